//! Lets an adapter choose, once for each model, how its products are tiled. A shader in other tiles is used only once it
//! has given the very bits of the usual one, so no sample depends on the choice.

use anyhow::Result;
use m3_kernels::ops::Op;
use m3_kernels::wgpu::{self, Contest, Form, Tiling};
use m3_kernels::{Program, Workload};
use m3_message::message;
use serde_json::Value;

use super::first_run::{Attempt, Trial};
use super::task::{Cause, Failure, Setup, Task};
use super::{Notify, record};

/// The networks that run hundreds of times in a song, with the most rows that they then have.
const REPEATED: [(Workload, &str, usize); 2] = [(Workload::Step, "LM", 32), (Workload::Bulk, "DiT", usize::MAX)];

/// Has a child do a task. None if there can be no child, as speed is not worth a crash.
pub type Ask = fn(&Task, Notify) -> Option<Result<Value, Failure>>;

pub struct Tuner<'a> {
    pub trial: &'a Trial,
    /// It has passed, in the adapter's usual tiles.
    pub attempt: &'a Attempt,
    pub ask: Ask,
}

impl Tuner<'_> {
    /// The attempt's form, in the tiling that is fastest for some programs.
    pub fn tuned(&self, programs: &[Program], notify: Notify) -> Result<Form> {
        let (_, _, usual) = self.attempt.setup.adapter();
        if self.trial.verdict(self.attempt).keeps_its_tiles {
            return Ok(usual);
        }
        let mut form = usual;
        for (workload, section, most_rows) in REPEATED {
            let products = programs.iter().filter(|program| program.workload() == workload).flat_map(|program| {
                program.ops().iter().enumerate().filter_map(move |(index, op)| match op {
                    Op::Linear(op) if program.section(index) == section && op.input.rows <= most_rows => Some(op),
                    _ => None,
                })
            });
            let Some(contest) = Contest::among(workload, products) else { continue };
            let won = self.winner(contest, section, notify)?.unwrap_or(usual.tiling);
            form.tiling = match workload {
                Workload::Step => Tiling { gemm: form.tiling.gemm, ..won },
                Workload::Bulk => Tiling { gemm: won.gemm, ..form.tiling },
            };
        }
        Ok(if form != usual && self.changes_no_bit(form, programs, notify)? { form } else { usual })
    }

    /// None if the contest could not be held. After a crash it is not held again.
    fn winner(&self, contest: Contest, network: &str, notify: Notify) -> Result<Option<Tiling>> {
        let Self { trial, attempt, ask } = self;
        let file = record::path(&trial.folder, (&trial.gpu, &attempt.key, contest.key)).with_extension("tiling");
        if let Some(known) = record::read(&file) {
            return Ok(known);
        }
        let mut timing = Some(message!(Backend, format!("timing the kernels on this model's {network}")));
        let announce: Notify = &mut |_| timing.take().iter().for_each(&mut *notify);
        match ask(&Task::Tune(attempt.setup.clone(), contest), announce) {
            Some(Err(Failure { cause: Cause::Stopped, error, .. })) => Err(error),
            None | Some(Err(Failure { cause: Cause::Shortage | Cause::Closed, .. })) => Ok(None),
            Some(outcome) => {
                let won = outcome.ok().and_then(|won| serde_json::from_value(won).ok());
                record::write(&file, &won);
                Ok(won)
            }
        }
    }

    /// Whether all the shaders of some programs in a retiled `form` are known to give the bits of the usual ones. Those
    /// that are new are compared, and if one fails, the adapter keeps its usual tiles for good.
    pub fn changes_no_bit(&self, form: Form, programs: &[Program], notify: Notify) -> Result<bool> {
        let Self { trial, attempt, ask } = self;
        let mut verdict = trial.verdict(attempt);
        let mut shaders = verdict.shaders.clone();
        let (api, index, usual) = attempt.setup.adapter();
        // Those that no tiling changes are left to the self-test.
        wgpu::excerpts(&usual, programs, &mut shaders);
        let excerpts = wgpu::excerpts(&form, programs, &mut shaders);
        if excerpts.is_empty() || verdict.keeps_its_tiles {
            return Ok(!verdict.keeps_its_tiles);
        }
        let compared = Vec::from_iter(excerpts.iter().flat_map(|excerpt| excerpt.shaders.clone()));
        match ask(&Task::Compare([Setup::Adapter { api, index, form }, attempt.setup.clone()], excerpts), notify) {
            Some(Err(Failure { cause: Cause::Stopped, error, .. })) => return Err(error),
            None | Some(Err(Failure { cause: Cause::Shortage | Cause::Closed, .. })) => return Ok(false),
            Some(Err(_)) => verdict.keeps_its_tiles = true,
            Some(Ok(_)) => verdict.shaders.extend(compared),
        }
        record::write(&trial.file(attempt), &verdict);
        Ok(!verdict.keeps_its_tiles)
    }
}

#[cfg(test)]
mod tests {
    use anyhow::anyhow;
    use m3_kernels::Precision;
    use m3_kernels::ops::{Linear, Projection};
    use m3_kernels::wgpu::{Api, paper};
    use m3_quant::DType;
    use serde_json::json;

    use super::*;

    const FORM: Form = Form::plain(Precision::Fast);
    const OTHER: Tiling = Tiling { gemm: [64, 128], gemv_strips: 1, gemv_rows: 8 };

    fn program(workload: Workload, section: &'static str, dtype: DType) -> Program {
        let (device, _) = paper::on_paper(FORM);
        let matrix = device.matrix(m3_kernels::random::tensor(dtype, &[32, 32], 0, 0.0, 1.0)).unwrap();
        let [input, output] =
            [(); 2].map(|()| device.buffer(if workload == Workload::Step { 2 } else { 200 }, 32).unwrap());
        let mut program = Program::new(workload);
        program.enter(section);
        program.push(Linear::new(&input, &[Projection { matrix, bias: None }], &output));
        program
    }

    #[test]
    fn each_network_is_timed_once_and_its_tiles_are_used_only_where_they_are_known_to_change_no_bit() {
        let folder = tempfile::tempdir().unwrap();
        let trial = Trial {
            gpu: "a GPU".into(),
            folder: folder.path().into(),
            cost: "",
            way_out: "",
            report: String::new(),
            gives_up: false,
            tolerates_rounding: true,
            perform: |_, _| unreachable!(),
        };
        let setup = Setup::Adapter { api: Api::Vulkan, index: 0, form: FORM };
        let attempt = &Attempt { setup, key: String::new(), without: "" };
        let chosen = |programs: &[Program], ask: Ask| {
            Tuner { trial: &trial, attempt, ask }.tuned(programs, &mut |_| ()).unwrap().tiling
        };
        let agrees: Ask = |_, _| Some(Ok(json!(OTHER)));
        let fails: Ask = |_, _| Some(Err(Cause::Fault.of(anyhow!("other bits, or a crash"))));
        let not_asked: Ask = |_, _| unreachable!();

        let song = [program(Workload::Step, "LM", DType::Q4_0), program(Workload::Bulk, "DiT", DType::Q4_0)];
        let prompt = [program(Workload::Bulk, "prompt", DType::Q8_0)];
        assert_eq!(chosen(&prompt, not_asked), FORM.tiling);
        assert_eq!(chosen(&song, |_, _| Some(Err(Cause::Shortage.of(anyhow!("full"))))), FORM.tiling);
        assert_eq!(chosen(&song[1..], agrees), Tiling { gemm: OTHER.gemm, ..FORM.tiling });
        assert_eq!([chosen(&song, agrees), chosen(&song, not_asked)], [OTHER; 2]);

        let other_model = [program(Workload::Step, "LM", DType::Q8_0)];
        assert_eq!([chosen(&other_model, fails), chosen(&other_model, not_asked)], [FORM.tiling; 2]);

        // The prompt's shader is new, and was not timed.
        let whole = [&song[..], &prompt].concat();
        assert_eq!([chosen(&whole, |_, _| None), chosen(&song, not_asked)], [FORM.tiling, OTHER]);
        assert_eq!([chosen(&whole, fails), chosen(&song, not_asked)], [FORM.tiling; 2]);
    }
}
