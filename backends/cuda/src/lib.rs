//! The CUDA backend of layerdiff.
