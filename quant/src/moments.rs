//! How the second moments of a layer's inputs are laid out, from the kernels that sum them to the quantizer.
//!
//! Only the columns within one *run* are paired. A run is stored as the lower triangle of its matrix, row after row: the
//! product of its columns `i` and `j <= i` is at `triangle(i) + j`. The runs follow each other, and the last may be short.

/// The columns of a run. Whole matrices of moments would be 30 times as large, and gain little.
pub const RUN: usize = 256;

/// The values in the triangle of so many columns.
pub const fn triangle(cols: usize) -> usize {
    cols * (cols + 1) / 2
}

/// The values in all the runs of a layer with so many inputs.
pub const fn len(cols: usize) -> usize {
    cols / RUN * triangle(RUN) + triangle(cols % RUN)
}

/// Each run's triangle.
pub fn runs(moments: &[f32]) -> std::slice::Chunks<'_, f32> {
    moments.chunks(triangle(RUN))
}

/// Each column's product with itself.
pub fn diagonal(moments: &[f32]) -> impl Iterator<Item = f32> {
    runs(moments).flat_map(|run| (1..).map_while(|cols| run.get(triangle(cols) - 1).copied()))
}
