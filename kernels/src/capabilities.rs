//! What a back end can do. Code above the seam asks this, and never which back end it has.

/// Fixed for the life of a back end.
#[derive(Clone, Copy, Debug)]
pub struct Capabilities {
    /// The most bytes that one buffer can take. A back end may split the other resources.
    pub largest_buffer: u64,
    /// The bytes to leave free where there is a choice, as not all that is reported as free can be had.
    pub spare_bytes: u64,
    /// Whether it allocates in this process's own memory.
    pub uses_host_memory: bool,
    pub queues: Queues,
    pub arithmetic: Arithmetic,
    pub accuracy: Accuracy,
}

/// How a back end and its forks run their work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Queues {
    /// Work is done before the call that asks for it returns.
    Immediate,
    /// Work goes on while the host does something else, but forks take turns.
    Shared,
    /// Work goes on while the host does something else, and forks run side by side.
    Concurrent,
}

#[derive(Clone, Copy, Debug)]
pub struct Arithmetic {
    /// What activations are rounded to before they meet quantized weights, in a step and in bulk.
    pub step_products: Operand,
    pub bulk_products: Operand,
    /// Whether the products were written for matrix units that this processor lacks, and so are slow.
    pub emulates_matrix_units: bool,
    /// Whether a bulk product is faster with a q8_r matrix than with any other quantized one.
    pub int8_is_faster: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operand {
    F32,
    F16,
    Int8,
}

/// The least signal-to-error ratios that a back end promises, in dB. The [suite](crate::suite) holds it to them.
#[derive(Clone, Copy, Debug)]
pub struct Accuracy {
    pub quantized_product_db: f64,
    pub float_product_db: f64,
    pub attention_db: f64,
    pub convolution_db: f64,
    /// Several ops as one program, against the same ops one by one.
    pub fused_db: f64,
}

impl Accuracy {
    /// f32 sums of up to 14,000 terms, in any order, stay above this.
    pub const F32_DB: f64 = 100.0;
    /// Operands rounded to f16's 11 bits give about 70 dB, and a softmax or a gate costs some more.
    const F16_DB: f64 = 55.0;
    /// Activations rounded to 8 bits give about 45 dB, and a gate costs some more.
    const INT8_DB: f64 = 38.0;
    /// With one scale for a whole row they give about 42 dB. This holds for q8_r matrices on every back end.
    pub const ROTATED_DB: f64 = 35.0;
    /// Keys and values of 8 bits give about 43 dB, on every back end.
    pub const QUANTIZED_CACHE_DB: f64 = 38.0;

    pub const F32: Self = Self {
        quantized_product_db: Self::F32_DB,
        float_product_db: Self::F32_DB,
        attention_db: Self::F32_DB,
        convolution_db: Self::F32_DB,
        fused_db: Self::F32_DB,
    };

    /// With halves in products and in the cache. Convolutions stay in f32.
    pub const F16: Self = Self {
        quantized_product_db: Self::F16_DB,
        float_product_db: Self::F16_DB,
        attention_db: Self::F16_DB,
        fused_db: Self::F16_DB,
        ..Self::F32
    };

    /// The same, with 8-bit activations against quantized weights.
    pub const INT8: Self = Self { quantized_product_db: Self::INT8_DB, ..Self::F16 };
}
