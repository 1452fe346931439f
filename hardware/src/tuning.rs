//! Lets an adapter choose, once for each model, how its products are tiled. No result depends on the choice.

use anyhow::Result;
use m3_kernels::ops::Op;
use m3_kernels::wgpu::{Contest, Form, Tiling};
use m3_kernels::{Program, Workload};

use super::first_run::{Attempt, Lost, Trial};
use super::record;
use super::task::{Cause, Failure, Task};

/// The networks that run hundreds of times in a song.
const REPEATED: [(Workload, &str); 2] = [(Workload::Step, "LM"), (Workload::Bulk, "DiT")];

/// The fastest for some programs, in a `form` that has passed as `attempt`.
pub fn tiling(trial: &Trial, attempt: &Attempt, form: Form, programs: &[Program]) -> Result<Tiling> {
    let mut tiling = form.tiling;
    for (workload, section) in REPEATED {
        let programs = programs.iter().filter(|program| program.workload() == workload);
        let products = programs.flat_map(|program| {
            program.ops().iter().enumerate().filter_map(move |(index, op)| match op {
                Op::Linear(product) if program.section(index) == section => Some(product),
                _ => None,
            })
        });
        if let Some(contest) = Contest::among(workload, products) {
            let won = winner(trial, attempt, contest)?.unwrap_or(form.tiling);
            tiling = match workload {
                Workload::Step => Tiling { gemm: tiling.gemm, ..won },
                Workload::Bulk => Tiling { gemm: won.gemm, ..tiling },
            };
        }
    }
    Ok(tiling)
}

/// None if the contest failed. After a crash it is not held again.
fn winner(trial: &Trial, attempt: &Attempt, contest: Contest) -> Result<Option<Tiling>> {
    let file = record::path(&trial.folder, (&trial.gpu, &attempt.key, contest.key)).with_extension("tiling");
    if let Some(known) = record::read(&file) {
        return Ok(known);
    }
    match (trial.perform)(Task::Tune(attempt.setup.clone(), contest), &mut |_| ()) {
        Err(Failure { cause: Cause::Stopped, error, .. }) => Err(error),
        Err(Failure { cause: Cause::Shortage | Cause::Closed, .. }) => Ok(None),
        Err(Failure { cause: Cause::Lost, error, .. }) => {
            record::write(&file, &None::<Tiling>);
            Err(error.context(Lost(format!("{} stopped answering; start m3 again", trial.gpu))))
        }
        outcome => {
            let won = outcome.ok().and_then(|won| serde_json::from_value(won).ok());
            record::write(&file, &won);
            Ok(won)
        }
    }
}

#[cfg(test)]
mod tests {
    use anyhow::anyhow;
    use m3_kernels::Precision;
    use m3_kernels::ops::{Linear, Projection};
    use m3_kernels::wgpu::{Api, paper};
    use m3_quant::DType;
    use serde_json::{Value, json};

    use super::*;
    use crate::Notify;
    use crate::task::Setup;

    const FORM: Form = Form::plain(Precision::Fast);
    const OTHER: Tiling = Tiling { gemm: [64, 128], gemv_strips: 1, gemv_rows: 8 };

    fn program(workload: Workload, section: &'static str, width: usize) -> Program {
        let (device, _) = paper::on_paper(FORM);
        let matrix = device.matrix(m3_kernels::random::tensor(DType::F32, &[width, width], 0, 0.0, 1.0)).unwrap();
        let [input, output] = [(); 2].map(|()| device.buffer(2, width).unwrap());
        let mut program = Program::new(workload);
        program.enter(section);
        program.push(Linear::new(&input, &[Projection { matrix, bias: None }], &output));
        program
    }

    #[test]
    fn each_network_is_timed_once_and_decides_only_its_own_tiles() {
        let folder = tempfile::tempdir().unwrap();
        let chosen = |programs: &[Program], perform: fn(Task, Notify) -> Result<Value, Failure>| {
            let trial = Trial {
                gpu: "a GPU".into(),
                folder: folder.path().into(),
                cost: "",
                way_out: "",
                report: String::new(),
                gives_up: false,
                tolerates_rounding: true,
                perform,
            };
            let setup = Setup::Adapter { api: Api::Vulkan, index: 0, form: FORM };
            tiling(&trial, &Attempt { setup, key: String::new(), without: "" }, FORM, programs).unwrap()
        };
        let song = [program(Workload::Step, "LM", 32), program(Workload::Bulk, "DiT", 32)];
        assert_eq!(chosen(&[program(Workload::Bulk, "prompt", 32)], |_, _| unreachable!()), FORM.tiling);
        assert_eq!(chosen(&song, |_, _| Err(Cause::Shortage.of(anyhow!("full")))), FORM.tiling);
        assert_eq!(chosen(&song[1..], |_, _| Ok(json!(OTHER))), Tiling { gemm: OTHER.gemm, ..FORM.tiling });
        assert_eq!(chosen(&song, |_, _| Ok(json!(OTHER))), OTHER);
        assert_eq!(chosen(&song, |_, _| unreachable!()), OTHER);

        let wider = [program(Workload::Step, "LM", 64)];
        assert_eq!(chosen(&wider, |_, _| Err(Cause::Fault.of(anyhow!("a crash")))), FORM.tiling);
        assert_eq!(chosen(&wider, |_, _| unreachable!()), FORM.tiling);
    }
}
