//! Differential testing for LLM inference: which op is wrong, and why.
