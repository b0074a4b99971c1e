//! The layerdiff program.
