//! Writes the WGSL of a shader.
//!
//! The `.wgsl` files are Jinja templates whose statements start with `#`. WGSL can neither leave out a binding nor
//! promise to unroll a loop, and a sum in an array that is not unrolled does not stay in a register.

use std::fmt;
use std::sync::LazyLock;

use anyhow::Result;
use m3_quant::DType;
use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, UndefinedBehavior, Value, context};

use super::weights::Format;

macro_rules! files {
    ($($name:literal),*) => {
        [$((concat!($name, ".wgsl"), include_str!(concat!($name, ".wgsl")))),*]
    };
}

static TEMPLATES: LazyLock<Environment> = LazyLock::new(|| {
    let mut templates = Environment::new();
    templates.set_syntax(SyntaxConfig::builder().line_statement_prefix("#").build().expect("a valid syntax"));
    templates.set_undefined_behavior(UndefinedBehavior::SemiStrict);
    #[rustfmt::skip]
    let files = files![
        "attend", "cache", "conv", "copy_cache", "finish", "flash", "flash_matrices", "gemm", "gemm_int8",
        "gemm_matrices", "gemm_registers", "gemv", "matrices", "merge", "normalize", "prelude", "probe", "quantize",
        "random", "reduce", "rowwise", "sample", "store", "weights"
    ];
    for (name, text) in files {
        templates.add_template(name, text).unwrap_or_else(|error| panic!("{error}"));
    }
    templates
});

/// What an operand's functions take and give.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Element {
    Float,
    Integer,
    /// Four floats of a row, at any alignment.
    Quad,
    /// Four words, aligned.
    Packed,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct OperandKind {
    pub name: String,
    pub element: Element,
    pub binding: usize,
    pub written: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct BindingKind {
    pub written: bool,
    /// Whether it is an array of 16-byte vectors, rather than of words.
    pub vectors: bool,
}

/// All that a shader's text depends on.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Variant {
    pub(super) file: &'static str,
    pub(super) kernel: &'static str,
    pub(super) constants: Vec<(&'static str, usize)>,
    /// Their names and types.
    pub(super) parameters: Vec<(String, &'static str)>,
    pub(super) operands: Vec<OperandKind>,
    pub(super) bindings: Vec<BindingKind>,
    pub(super) formats: Vec<(String, DType)>,
}

/// Its kernel, types, constants and operands. Variants that differ only in how operands share buffers read alike.
impl fmt::Display for Variant {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let types = self.formats.iter().map(|(_, dtype)| dtype.to_string());
        let constants = self.constants.iter().filter(|(_, value)| *value != 0);
        let constants = constants.map(|(name, value)| format!("{name}={value}"));
        let operands = self.operands.iter().map(|operand| operand.name.clone());
        let words = [self.kernel.to_string()].into_iter().chain(types).chain(constants).chain(operands);
        formatter.write_str(&Vec::from_iter(words).join(" "))
    }
}

impl Variant {
    pub fn kernel(&self) -> &'static str {
        self.kernel
    }

    /// Zero if it has none of that name.
    pub fn constant(&self, name: &str) -> usize {
        self.constants.iter().find(|(own, _)| *own == name).map_or(0, |(_, value)| *value)
    }

    pub fn wgsl(&self) -> Result<String> {
        let context = self.context();
        let render = |name: &str| TEMPLATES.get_template(name)?.render(&context);
        Ok(render("prelude.wgsl")? + "\n" + &render(&format!("{}.wgsl", self.file))?)
    }

    fn context(&self) -> Value {
        let pair = |name: &str, value: Value| Value::from_iter([name.into(), value]);
        let given = self.parameters.iter().map(|(name, kind)| pair(name, (*kind).into()));
        let shapes = self.operands.iter().flat_map(|OperandKind { name, .. }| {
            ["start", "stride", "rows", "cols"].map(|field| pair(&format!("{name}_{field}"), "u32".into()))
        });
        let operand = |OperandKind { name, element, binding, written }: &OperandKind| {
            let element = match element {
                Element::Float => "f32",
                Element::Integer => "u32",
                Element::Quad => "vec4<f32>",
                Element::Packed => "vec4<u32>",
            };
            context! { name, element, binding => *binding, written => *written }
        };
        let binding = |&BindingKind { written, vectors }| context! { written, vectors };
        let format = |(name, dtype): &(String, DType)| {
            let Format { bits, planes, high_bits, scales, .. } = Format::of(*dtype);
            pair(name, context! { name => dtype.to_string(), bits, planes, high_bits, scales })
        };
        context! {
            kernel => self.kernel,
            constants => Value::from_iter(self.constants.iter().map(|&(name, value)| pair(name, value.into()))),
            parameters => Value::from_iter(given.chain(shapes)),
            operands => Value::from_iter(self.operands.iter().map(operand)),
            names => Value::from_iter(self.operands.iter().map(|operand| &operand.name)),
            bindings => Value::from_iter(self.bindings.iter().map(binding)),
            formats => Value::from_iter(self.formats.iter().map(format)),
            ..Value::from(std::collections::BTreeMap::from_iter(self.constants.iter().copied()))
        }
    }
}
