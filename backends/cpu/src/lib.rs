//! The ndarray reference backend of layerdiff.
