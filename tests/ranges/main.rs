//! Every `fast` path on seeded weights whose values are as large and as uneven as the released model's.

mod loss;
mod model;
mod reach;

use m3::{Precision, Request};
use m3_kernels::Device;
use m3_kernels::cpu::{self, InstructionSet};
use m3_model::Weights;
use m3_runtime::music3::{Devices, Engine};
use m3_test_support::common;

fn exact() -> Device {
    cpu::open(InstructionSet::chosen().unwrap(), Precision::Exact, None).unwrap()
}

fn engine(weights: Weights, device: Device) -> Engine {
    Engine::new(weights, Devices::on(device).unwrap()).unwrap()
}

/// In two steps, so that the DiT also takes latents that have grown.
fn request() -> Request {
    let mut request = common::request(4);
    request.seed = 0;
    request.settings.steps = 2;
    request
}
