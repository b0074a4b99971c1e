//! The trace format of layerdiff.
