//! One run of one shader, described with no adapter: its operands, its parameters and its size.

use std::ops::Range;

use m3_quant::DType;

use super::form::{BINDING_ALIGNMENT, Form, Matrices};
use super::shader::{BindingKind, Element, OperandKind, Variant};
use crate::View;
use crate::resource::Handle;

/// A buffer of a prepared program, for what one dispatch hands to the next.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scratch {
    Values,
    Scales,
}

/// One of wgpu's buffers.
#[derive(Clone, PartialEq)]
pub enum Place {
    /// A resource that is too large for one binding has several parts.
    Part(Handle, usize),
    Scratch(Scratch),
}

/// A [`View`] of any place.
#[derive(Clone)]
pub struct Grid {
    pub place: Place,
    pub offset: usize,
    pub rows: usize,
    pub cols: usize,
    pub stride: usize,
}

impl Grid {
    /// Some rows of a resource whose parts have `per_part` rows. They must lie in one part.
    pub fn of_parts(handle: &Handle, per_part: usize, rows: Range<usize>, cols: usize) -> Self {
        let place = Place::Part(handle.clone(), rows.start / per_part);
        Self { place, offset: rows.start % per_part * cols, rows: rows.len(), cols, stride: cols }
    }

    pub fn scratch(scratch: Scratch, rows: usize, cols: usize) -> Self {
        Self { place: Place::Scratch(scratch), offset: 0, rows, cols, stride: cols }
    }

    /// What a binding must span to hold it.
    fn extent(&self) -> Range<usize> {
        let end = self.offset + (self.rows - 1) * self.stride + self.cols;
        self.offset / BINDING_ALIGNMENT * BINDING_ALIGNMENT..end.next_multiple_of(4)
    }

    fn is_aligned(&self) -> bool {
        (self.offset | self.cols | if self.rows > 1 { self.stride } else { 0 }).is_multiple_of(4)
    }
}

impl From<View> for Grid {
    fn from(View { buffer, offset, rows, cols, stride }: View) -> Self {
        Self { place: Place::Part(buffer, 0), offset, rows, cols, stride }
    }
}

#[derive(Clone)]
pub struct Binding {
    pub place: Place,
    pub words: Range<usize>,
}

#[derive(Clone)]
pub struct Dispatch {
    pub variant: Variant,
    pub bindings: Vec<Binding>,
    pub groups: [usize; 3],
    /// Floating-point operations, or as many as would take the time of its reads.
    pub work: u64,
    grids: Vec<Grid>,
    parameters: Vec<u32>,
}

impl Dispatch {
    /// `kernel` tells the kernels of one `file` apart.
    pub fn new(file: &'static str, kernel: &'static str, threads: usize) -> Self {
        let variant = Variant { file, kernel, ..Variant::default() };
        let empty = Self { variant, bindings: vec![], groups: [1; 3], work: 0, grids: vec![], parameters: vec![] };
        empty.constant("THREADS", threads).number("nan", f32::NAN.to_bits() as usize)
    }

    /// A value that the shader is compiled for.
    pub fn constant(mut self, name: &'static str, value: impl Into<usize>) -> Self {
        self.variant.constants.push((name, value.into()));
        self
    }

    /// The constants that turn on f16 and matrices.wgsl, as far as the form has them.
    pub fn with_halves_and_matrices(self, form: &Form) -> Self {
        let Matrices { side, doubled } = form.matrices.unwrap_or(Matrices { side: 0, doubled: false });
        let may_double = side > 0 && (doubled || form.subgroups.is_some_and(|sizes| sizes.largest > 32));
        self.constant("HALVES", form.halves)
            .constant("SIDE", side)
            .constant("DOUBLED", doubled)
            .constant("TURNS", 1 + usize::from(may_double))
    }

    /// A parameter. One that stands for a negative number wraps around.
    pub fn number(self, name: impl Into<String>, value: usize) -> Self {
        self.parameter(name.into(), "u32", value as u32)
    }

    pub fn float(self, name: impl Into<String>, value: f32) -> Self {
        self.parameter(name.into(), "f32", value.to_bits())
    }

    fn parameter(mut self, name: String, kind: &'static str, word: u32) -> Self {
        self.variant.parameters.push((name, kind));
        self.parameters.push(word);
        self
    }

    /// An operand, if there is one.
    pub fn reads(self, name: impl Into<String>, element: Element, grid: Option<impl Into<Grid>>) -> Self {
        match grid {
            Some(grid) => self.read(name, element, grid),
            None => self,
        }
    }

    pub fn read(self, name: impl Into<String>, element: Element, grid: impl Into<Grid>) -> Self {
        self.operand(name.into(), element, grid.into(), false)
    }

    pub fn write(self, name: impl Into<String>, element: Element, grid: impl Into<Grid>) -> Self {
        self.operand(name.into(), element, grid.into(), true)
    }

    /// Strips of a matrix, with the functions that decode them. Those of q8_r need none.
    pub fn weights(mut self, dtype: DType, strips: Grid) -> Self {
        let earlier = self.variant.operands.iter().filter(|operand| operand.name.starts_with("matrix_")).count();
        let name = format!("matrix_{earlier}");
        self.variant.formats.extend((dtype != DType::Q8R).then(|| (name.clone(), dtype)));
        self.read(name, Element::Packed, strips)
    }

    fn operand(mut self, name: String, element: Element, grid: Grid, written: bool) -> Self {
        let extent = grid.extent();
        let binding = self.bindings.iter().position(|binding| binding.place == grid.place).unwrap_or_else(|| {
            self.bindings.push(Binding { place: grid.place.clone(), words: extent.clone() });
            self.variant.bindings.push(BindingKind { written: false, vectors: true });
            self.bindings.len() - 1
        });
        let words = &mut self.bindings[binding].words;
        *words = words.start.min(extent.start)..words.end.max(extent.end);
        let kind = &mut self.variant.bindings[binding];
        kind.written |= written;
        kind.vectors &= matches!(element, Element::Quad | Element::Packed) && grid.is_aligned();
        self.variant.operands.push(OperandKind { name, element, binding, written });
        self.grids.push(grid);
        self
    }

    pub fn sized(self, groups: [usize; 3], work: u64) -> Self {
        Self { groups, work, ..self }
    }

    /// The shader's `Parameters`: those that were given, then each operand's start, stride, rows and columns.
    pub fn uniforms(&self) -> Vec<u32> {
        let shapes = self.variant.operands.iter().zip(&self.grids).flat_map(|(operand, grid)| {
            let unit = if self.variant.bindings[operand.binding].vectors { 4 } else { 1 };
            let start = grid.offset - self.bindings[operand.binding].words.start;
            [start / unit, grid.stride / unit, grid.rows, grid.cols].map(|value| value as u32)
        });
        self.parameters.iter().copied().chain(shapes).collect()
    }

    pub fn shapes(&self) -> impl Iterator<Item = (String, [usize; 2])> {
        self.variant
            .operands
            .iter()
            .zip(&self.grids)
            .map(|(operand, grid)| (operand.name.clone(), [grid.rows, grid.cols]))
    }

    /// The bytes of the operands that it only reads, each counted once.
    pub fn read_bytes(&self) -> u64 {
        let read = self.variant.operands.iter().zip(&self.grids).filter(|(operand, _)| !operand.written);
        read.map(|(_, grid)| 4 * (grid.rows * grid.cols) as u64).sum()
    }
}
