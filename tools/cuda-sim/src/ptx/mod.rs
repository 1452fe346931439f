//! From PTX text to kernels that the machine can run. Anything that is not understood is refused at load.

mod arithmetic;
mod collective;
mod convert;
mod decode;
mod lanewise;
mod parse;
mod transfer;

use std::sync::{Arc, OnceLock};

use crate::fault::{Result, fail};
use crate::machine::Kernel;

/// A parsed PTX file.
pub struct Module {
    /// The PTX version times ten.
    pub version: u32,
    /// The oldest architecture that can run it.
    pub target: u32,
    entries: Vec<(parse::Entry, OnceLock<Arc<Kernel>>)>,
}

impl Module {
    pub fn parse(text: &str) -> Result<Module> {
        let file = parse::parse(text)?;
        let entries = file.entries.into_iter().map(|entry| (entry, OnceLock::new())).collect();
        Ok(Module { version: file.version, target: file.target, entries })
    }

    /// Decodes a kernel when it is first asked for, as the driver's lazy loading does.
    pub fn kernel(&self, name: &str) -> Result<Arc<Kernel>> {
        let Some((entry, decoded)) = self.entries.iter().find(|(entry, _)| entry.name == name) else {
            fail!(NotFound, "the module has no kernel `{name}`");
        };
        if let Some(kernel) = decoded.get() {
            return Ok(kernel.clone());
        }
        let kernel = Arc::new(decode::decode(entry).map_err(|fault| fault.at(name))?);
        Ok(decoded.get_or_init(|| kernel).clone())
    }
}
