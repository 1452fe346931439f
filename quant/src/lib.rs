//! Block formats, quantizers, GGUF and package I/O.
