//! Converts and runs MiniMax Music 3.
