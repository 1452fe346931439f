//! The tensors that together change one parameter of a module, and the term that they stand for.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};

use super::delta::Term;
use super::keys::Role;
use super::matrix::Matrix;
use super::settings::Kind;
use crate::container::{Element, Raw};
use crate::rows::sum_of_squares;

/// One of an adapter's tensors.
pub struct Part<'a> {
    pub key: &'a str,
    pub raw: &'a Raw,
}

impl Part<'_> {
    /// Trainers save an alpha that was a Python integer as int64.
    pub fn scalar(&self) -> Result<f32> {
        let wrong = || format!("{} is not one finite number", self.key);
        ensure!(self.raw.count() == 1, wrong());
        let value = match (&self.raw.element, &self.raw.bytes[..]) {
            (Element::Other(name), bytes) if name == "I64" => i64::from_le_bytes(bytes.try_into()?) as f32,
            (Element::Other(name), bytes) if name == "I32" => i32::from_le_bytes(bytes.try_into()?) as f32,
            (Element::Other(name), bytes) if name == "F64" => f64::from_le_bytes(bytes.try_into()?) as f32,
            _ => self.matrix()?.values[0],
        };
        ensure!(value.is_finite(), wrong());
        Ok(value)
    }

    pub fn matrix(&self) -> Result<Matrix> {
        let tensor = self.raw.tensor().context(self.key.to_owned())?;
        let values = tensor.to_f32();
        ensure!(sum_of_squares(&values).is_finite(), "{} holds NaN or infinity", self.key);
        Ok(Matrix { cols: values.len() / tensor.shape()[0], values })
    }
}

#[derive(Default)]
pub struct Parts<'a>(pub BTreeMap<Role, Part<'a>>);

impl Parts<'_> {
    /// As far as the keys tell. None for a plain difference.
    pub fn kind(&self) -> Option<Kind> {
        let of = |role: &Role| match role {
            Role::Alpha | Role::Diff | Role::UpBias => None,
            Role::Up | Role::Down => Some(Kind::Lora),
            Role::HiraUp | Role::HiraDown => Some(Kind::Hira),
            Role::FirstUp | Role::FirstDown | Role::SecondUp | Role::SecondDown => Some(Kind::Loha),
            Role::Outer | Role::OuterA | Role::OuterB | Role::Inner | Role::InnerA | Role::InnerB => Some(Kind::Lokr),
            Role::Lengths => Some(Kind::Dora),
        };
        self.0.keys().rev().find_map(of)
    }

    /// DoRA's, one for each of so many `rows`.
    pub fn take_lengths(&mut self, rows: usize) -> Result<Vec<f32>> {
        let part = self.0.remove(&Role::Lengths).context("it has no lora_magnitude_vector")?;
        let Raw { shape, .. } = part.raw;
        // LyCORIS may keep a length for each column instead, which only the shape tells.
        let is_of_columns = part.key.ends_with("dora_scale") && shape.first() != Some(&rows);
        let wrong = format!("{} is {shape:?}, and m3 knows only DoRA with a length for each of {rows} rows", part.key);
        ensure!(part.raw.count() == rows && !is_of_columns, wrong);
        Ok(part.matrix()?.values)
    }

    /// The term, which must have `shape`, and its rank if its factors have one.
    pub fn term(&self, shape: [usize; 2]) -> Result<(Term, Option<usize>)> {
        let matrix = |role| self.0.get(&role).with_context(|| format!("its {role:?} matrix is missing"))?.matrix();
        let pair = |left, right| -> Result<(Matrix, Matrix)> {
            let (left, right) = (matrix(left)?, matrix(right)?);
            let fits = left.cols == right.rows() && left.rows() <= shape[0] && right.cols <= shape[1];
            ensure!(
                fits,
                "its factors are {:?}, which do not give the model's {shape:?}",
                [left.shape(), right.shape()]
            );
            Ok((left, right))
        };
        let low_rank = |up, down| pair(up, down).map(|(up, down)| (Some(up.cols), Term::LowRank { up, down }, 2));
        let factor = |whole, a, b| -> Result<(Matrix, Option<usize>, usize)> {
            match self.0.contains_key(&whole) {
                true => Ok((matrix(whole)?, None, 1)),
                false => pair(a, b).map(|(a, b)| (a.times(&b), Some(a.cols), 2)),
            }
        };

        let (rank, term, keys_used) = match self.kind() {
            None => {
                let Part { key, raw } = self.0.values().next().context("it has no matrices")?;
                let tensor = raw.tensor().context((*key).to_owned())?;
                ensure!(!Term::any_row(&tensor, |row| !sum_of_squares(row).is_finite()), "{key} holds NaN or infinity");
                (None, Term::Dense(tensor), 1)
            }
            Some(Kind::Lokr) => {
                let (outer, outer_rank, outer_keys) = factor(Role::Outer, Role::OuterA, Role::OuterB)?;
                let (inner, inner_rank, inner_keys) = factor(Role::Inner, Role::InnerA, Role::InnerB)?;
                (inner_rank.or(outer_rank), Term::Kronecker { outer, inner }, outer_keys + inner_keys)
            }
            Some(Kind::Loha) => {
                let pairs = [pair(Role::FirstUp, Role::FirstDown)?, pair(Role::SecondUp, Role::SecondDown)?];
                let [first, second] = pairs.each_ref().map(|(up, down)| [up.rows(), down.cols]);
                ensure!(first == second, "its two products are {first:?} and {second:?}");
                (Some(pairs[0].0.cols), Term::Hadamard(pairs), 4)
            }
            Some(Kind::Hira) => low_rank(Role::HiraUp, Role::HiraDown)?,
            Some(_) => low_rank(Role::Up, Role::Down)?,
        };
        ensure!(keys_used == self.0.len(), "it mixes keys of several kinds: {:?}", self.0.keys());
        ensure!(term.shape() == shape, "its delta is {:?}, but the model's tensor is {shape:?}", term.shape());
        Ok((term, rank))
    }
}
