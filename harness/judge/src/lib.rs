//! Replays an op from its recorded inputs and says whether it is wrong, and why.
