//! The kernels' PTX, which `tools/build-kernels.py` generates into `kernels/ptx/`.

/// A [`Module`] from its name and its targets.
macro_rules! module {
    ($name:literal, $($target:literal),*) => {
        Module { name: $name, builds: &[$(include_str!(concat!("../../ptx/", $name, ".sm_", $target, ".ptx"))),*] }
    };
}

pub static ATTENTION: Module = module!("attention", 75, 80, 90);
pub static SHORT: Module = module!("short_attention", 75, 80, 90);
pub static FLASH: Module = module!("flash", 75, 80);
pub static CONV: Module = module!("conv", 75, 80);
pub static GEMV: Module = module!("gemv", 75, 80, 90);
pub static GEMM: Module = module!("gemm", 75, 80);
pub static INT8: Module = module!("int8", 75, 80);
pub static PROBE: Module = module!("probe", 75, 80);
pub static ROWWISE: Module = module!("rowwise", 75, 80, 90);
pub static SAMPLE: Module = module!("sample", 75, 80, 90);

/// One `.cu` file.
pub struct Module {
    pub name: &'static str,
    /// For sm_75, for sm_80, and if its kernels can overlap the one before, for sm_90.
    pub builds: &'static [&'static str],
}

impl Module {
    pub fn ptx(&self, arch: i32) -> &'static str {
        self.builds[(usize::from(arch >= 80) + usize::from(arch >= 90)).min(self.builds.len() - 1)]
    }

    pub fn can_overlap(&self) -> bool {
        self.builds.len() > 2
    }

    pub const fn kernel(&'static self, name: &'static str) -> Kernel {
        Kernel { module: self, name }
    }
}

#[derive(Clone, Copy)]
pub struct Kernel {
    pub module: &'static Module,
    pub name: &'static str,
}
