//! What must not change: parity with the diffusers pipeline, and the bytes of packages.
//!
//! `tools/golden/make.py` writes the traces and the prompt ids. `tokenizer.json.xz` is the released model's tokenizer,
//! which is Qwen's vocabulary (Apache-2.0, Alibaba Cloud) with MiniMax's control tokens.

mod attention;
mod checksums;
mod model;
mod prompts;
mod traces;
