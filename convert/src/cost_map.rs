//! An importance file's costs for people: a table and a picture of layer against role, for each network.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use m3_model::Component;
use plotters::prelude::*;
use serde::Serialize;

use crate::importance::{Importance, split};
use crate::sensitivity::{Costs, TRIAL, role_and_layer};

/// A cell's width and height, in pixels.
const CELL: (i32, i32) = (84, 18);

/// Displays as tables, and serializes as what `m3-convert inspect --json` prints of an importance file.
#[derive(Debug, Serialize)]
pub struct CostMap {
    version: u32,
    costs: Costs,
}

/// One network's costs, as shares of their sum.
struct Grid {
    title: String,
    roles: Vec<String>,
    layers: BTreeMap<usize, Vec<f32>>,
}

impl CostMap {
    /// None if that is not an importance file.
    pub fn read(path: &Path) -> Result<Option<Self>> {
        if !Importance::is_at(path) {
            return Ok(None);
        }
        let costs = Importance::open(path).with_context(|| format!("in {}", path.display()))?.costs;
        ensure!(
            costs.values().any(|&cost| cost > 0.0),
            "{} has moments but no costs; `m3-run calibrate` measures both",
            path.display()
        );
        Ok(Some(Self { version: 1, costs }))
    }

    fn grid(&self, component: Component) -> Option<Grid> {
        let own = self.costs.iter().filter_map(|(name, cost)| {
            let (role, layer) = role_and_layer(split(name).filter(|it| it.0 == component)?.1);
            let last_word = role.rsplit('.').find(|part| *part != "weight" && part.parse::<usize>().is_err())?;
            Some(((layer, last_word.to_owned()), *cost))
        });
        let cells = BTreeMap::from_iter(own);
        let total: f32 = cells.values().sum();
        let roles = Vec::from_iter(BTreeSet::from_iter(cells.keys().map(|(_, role)| role.clone())));
        let share = |layer, role: &String| cells.get(&(layer, role.clone())).map_or(0.0, |cost| cost / total);
        let layers = cells.keys().map(|&(layer, _)| (layer, roles.iter().map(|role| share(layer, role)).collect()));
        let unit = if component == Component::Transformer { "of the latents' energy" } else { "nats a frame" };
        let title = format!("{component}: each matrix's share of {total:.2e} {unit}, in {TRIAL}");
        (total > 0.0).then_some(Grid { title, layers: layers.collect(), roles })
    }

    fn grids(&self) -> Vec<Grid> {
        Component::ALL.into_iter().filter_map(|component| self.grid(component)).collect()
    }

    /// The redder a cell, the more it costs.
    pub fn svg(&self) -> Result<String> {
        let grids = self.grids();
        let columns = grids.iter().map(|grid| grid.roles.len()).fold(7, usize::max) + 1;
        let lines: usize = grids.iter().map(|grid| grid.layers.len() + 3).sum();
        let size = (columns as u32 * CELL.0 as u32, lines as u32 * CELL.1 as u32);
        let mut svg = String::new();
        {
            let area = SVGBackend::with_string(&mut svg, size).into_drawing_area();
            area.fill(&WHITE)?;
            let corner = |column, line| (column * CELL.0, line * CELL.1);
            let write = |text: &str, (x, y)| area.draw(&Text::new(text, (x + 6, y + 3), ("sans-serif", 15)));
            let mut lines = 0..;
            for Grid { title, roles, layers } in &grids {
                let [_, top, heads] = [(); 3].map(|()| lines.next().unwrap_or_default());
                write(title, corner(0, top))?;
                (1..).zip(roles).try_for_each(|(column, role)| write(role, corner(column, heads)))?;
                let most = layers.values().flatten().copied().fold(0.0, f32::max);
                for ((layer, shares), line) in layers.iter().zip(&mut lines) {
                    write(&format!("layer {layer}"), corner(0, line))?;
                    for (column, share) in (1..).zip(shares) {
                        let tint = RED.mix(0.7 * f64::from(share / most).sqrt()).filled();
                        area.draw(&Rectangle::new([corner(column, line), corner(column + 1, line + 1)], tint))?;
                        write(&format!("{:.2}%", 100.0 * share), corner(column, line))?;
                    }
                }
            }
            area.present()?;
        }
        Ok(svg)
    }
}

impl fmt::Display for CostMap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Grid { title, roles, layers } in self.grids() {
            writeln!(f, "{title}\nlayer{}", String::from_iter(roles.iter().map(|role| format!("{role:>11}"))))?;
            for (layer, shares) in layers {
                let cells = shares.iter().map(|share| format!("{:>10.2}%", 100.0 * share));
                writeln!(f, "{layer:>5}{}", String::from_iter(cells))?;
            }
        }
        Ok(())
    }
}
