//! The recorded ops and their CPU and CUDA back ends.
