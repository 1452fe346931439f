//! A stand-in CUDA driver with a PTX interpreter.
