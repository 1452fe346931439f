//! No adapter panics, aborts or hangs. On Linux, the system ends this program if it takes too much memory or time.

use std::collections::BTreeMap;
use std::fs;

use fastrand::Rng;
use m3_model::lora::{Base, Deltas, Lora};
use m3_model::{Component, inventory, sidecars};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};

const ROUNDS: u64 = 4000;
const MODULE: &str = "model.layers.0.self_attn.q_proj";
const SHAPE: [usize; 2] = [6, 4];

type Tensors = BTreeMap<String, (Vec<usize>, Vec<f32>)>;

fn tensors(prefix: &str, parts: &[(&str, &[usize])]) -> Tensors {
    let values = |shape: &[usize]| Vec::from_iter((0..shape.iter().product()).map(|at: usize| (at as f32).cos()));
    parts.iter().map(|&(name, shape)| (format!("{prefix}.{name}"), (shape.into(), values(shape)))).collect()
}

fn numbers(name: &str, values: &[f32]) -> (String, (Vec<usize>, Vec<f32>)) {
    (name.into(), (vec![values.len()], values.into()))
}

/// One of each kind, with its config.
fn sound(random: &mut Rng) -> (Tensors, Value) {
    let (up, down): (&[usize], &[usize]) = (&[6, 2], &[2, 4]);
    let mut lora = tensors(MODULE, &[("lora_B.weight", up), ("lora_A.weight", down)]);
    match random.u8(..7) {
        0 => (lora, json!({"init_lora_weights": "olora", "alpha_pattern": {r"layers\.\d.*": 4}})),
        1 => (lora, json!({"init_lora_weights": "pissa", "use_rslora": true})),
        2 => (lora.into_iter().chain(tensors(MODULE, &[("lora_magnitude_vector", &[6])])).collect(), json!({})),
        3 => (tensors(MODULE, &[("hira_B", up), ("hira_A", down)]), json!({"peft_type": "HIRA"})),
        4 => {
            let parts = [("hada_w1_a", up), ("hada_w1_b", down), ("hada_w2_a", up), ("hada_w2_b", down)];
            (tensors(MODULE, &parts), json!({"alpha": 2}))
        }
        5 => (tensors(MODULE, &[("lokr_w1", &[2, 2]), ("lokr_w2", &[3, 2])]), json!({"peft_type": "LOKR", "r": 4})),
        _ => {
            lora.extend([numbers("hot_step.param_method", &[4.0]), numbers("hot_step.pissa.meta", &[2.0; 6])]);
            (lora, json!({}))
        }
    }
}

fn mutate(tensors: &mut Tensors, random: &mut Rng) {
    let name = random.choice(tensors.keys()).unwrap().clone();
    let (shape, values) = tensors.get_mut(&name).unwrap();
    match random.u8(..4) {
        0 => {
            *shape = Vec::from_iter((0..random.usize(..4)).map(|_| random.usize(..8)));
            values.resize(shape.iter().product(), 0.5);
        }
        1 => values.iter_mut().take(random.usize(..9)).for_each(|value| {
            *value = random.choice([0.0, -1.0, 4.0, 1e30, f32::MAX, f32::NAN, f32::INFINITY]).unwrap();
        }),
        2 => {
            let end =
                random.choice(["alpha", "diff", "dora_scale", "lora_B.bias", "hira_A", "lokr_w2_a", "é"]).unwrap();
            let copy = tensors[&name].clone();
            tensors.insert(format!("{MODULE}.{end}"), copy);
        }
        _ if tensors.len() > 1 => drop(tensors.remove(&name)),
        _ => {}
    }
}

fn bytes(tensors: &Tensors) -> Vec<u8> {
    let data =
        Vec::from_iter(tensors.values().map(|(_, it)| Vec::from_iter(it.iter().flat_map(|it| it.to_le_bytes()))));
    let view = |((name, (shape, _)), data): ((&String, &(Vec<usize>, _)), _)| {
        (name.clone(), TensorView::new(Dtype::F32, shape.clone(), data).unwrap())
    };
    safetensors::serialize(tensors.iter().zip(data.iter().map(Vec::as_slice)).map(view), None).unwrap()
}

#[test]
fn mutated_adapters_are_computed_or_refused() {
    #[cfg(target_os = "linux")]
    for (resource, most) in [(rlimit::Resource::DATA, 1 << 30), (rlimit::Resource::CPU, 60)] {
        resource.set(most, most).unwrap();
    }
    let (mut configs, weight) = (sidecars::released_configs(), format!("{MODULE}.weight"));
    (configs.language_model.num_hidden_layers, configs.transformer.num_layers) = (1, 0);
    let layers = [(&*weight, SHAPE), (inventory::HEAD, SHAPE)].into();
    let shapes = [(Component::LanguageModel, layers), (Component::Transformer, BTreeMap::new())].into();
    let base = Base { configs: &configs, shapes, first_code: 0, stop: 0, folder: None };
    let weights = Vec::from_iter((0..24).map(|at| ((at * at) as f32).sin()));
    let keys = ["r", "lora_alpha", "alpha_pattern", "rank_pattern", "peft_type", "use_dora", "init_lora_weights"];
    let patterns = ["(", "(.*)*x", r"(\w*)*\1x", "(a{999}){999}", "_module."].map(|pattern| json!({pattern: 0}));
    let values = [json!([null, true, 0, -1, 1e300, "pissa", "olora", "LOKR", []]), json!(patterns)];
    let values = Vec::from_iter(values.iter().flat_map(|list| list.as_array().unwrap()));

    let folder = tempfile::tempdir().unwrap();
    let is_computed = |seed: &u64| {
        let random = &mut Rng::with_seed(*seed);
        let (mut adapter, mut config) = sound(random);
        let mut factors = tensors("pissa.L0.self_attn.q_proj", &[("B0", &[6, 2]), ("A0", &[2, 4])]);
        factors.extend([numbers("pissa.meta", &[1.0, 2.0, 0.0, 0.0, 0.0, 0.0, 2.0, 2.0])]);
        for _ in 0..random.usize(1..4) {
            match random.u8(..4) {
                0 => config[random.choice(keys).unwrap()] = (*random.choice(&values).unwrap()).clone(),
                1 => mutate(&mut factors, random),
                _ => mutate(&mut adapter, random),
            }
        }
        fs::write(folder.path().join("adapter_config.json"), config.to_string()).unwrap();
        fs::write(folder.path().join("adapter_model.safetensors"), bytes(&adapter)).unwrap();
        fs::write(folder.path().join("base.pissa-r2.safetensors"), bytes(&factors)).unwrap();
        Deltas::load_onto(&Lora::at(folder.path()), &base).is_ok_and(|deltas| {
            let delta = deltas.delta(Component::LanguageModel, &weight).unwrap().against(|| Some(weights.clone()));
            delta.compute(0..SHAPE[0], &weights, &mut [0.0; 24]);
            true
        })
    };
    // Enough of them must be, or the mutations would test only the first check.
    let computed = (0..ROUNDS).filter(is_computed).count() as u64;
    assert!((ROUNDS / 10..ROUNDS).contains(&computed), "{computed} were computed");
}
