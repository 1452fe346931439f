//! A model card: the README that a hub shows for a package, and its plot.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use m3_api::{Destination, Message};
use m3_files as files;
use m3_files::atomic;
use m3_model::Family;
use plotters::prelude::*;

use super::paragraphs;
use super::table::{SECONDS, Sizes, Table};

/// It tells our files from those that must not be replaced.
const MARK: &str = "<!-- Written by `m3-run eval --card`";

pub struct Card {
    path: PathBuf,
    plot: PathBuf,
    /// `OWNER/NAME`, if it is known.
    repository: Option<String>,
}

impl Card {
    /// Fails now, before the slow part, if it could not be written.
    pub fn new(path: &Path, repository: Option<String>) -> Result<Self> {
        let plot = path.with_file_name("kl-against-size.svg");
        ensure!(plot != path, "that is the name of the card's plot; give another, such as README.md");
        for path in [path, &plot] {
            files::check_writable(path)?;
            let is_free = !path.exists() || files::read_text(path).is_ok_and(|text| text.contains(MARK));
            ensure!(is_free, "{} exists, and is not eval's own; move it, or write the card elsewhere", path.display());
        }
        Ok(Self { path: path.into(), plot, repository })
    }

    /// `how` names the device and the arithmetic. It says where any copy of the earlier card has gone.
    pub fn write(&self, table: &Table, how: &str) -> Result<Option<Message>> {
        let svg = plot(table).context("cannot draw the plot")?;
        // XML allows no two hyphens in a comment, so there the mark is text that is not shown.
        atomic::write(&self.plot, svg.replace("</svg>", &format!("<desc><![CDATA[{MARK} -->]]></desc>\n</svg>")))?;
        let earlier = self.path.exists().then(|| files::read_text(&self.path)).transpose()?.unwrap_or_default();
        let card = paragraphs::update(&earlier, &self.text(table, how), MARK);
        Destination::replace(&self.path, card.as_bytes(), paragraphs::has_hashes(&earlier, MARK))
    }

    fn text(&self, table: &Table, how: &str) -> String {
        let credit = table.family.credit();
        let (task, program, request) = match table.family {
            Family::Music3 => {
                ("text-to-audio", "m3-run", r#"--caption "Slow indie folk" --instrumental --out song.flac"#)
            }
            Family::Higgs => ("text-to-speech", "m3-run speak", r#"--text "Good morning." --out morning.wav"#),
        };
        let mut all = Vec::from_iter(table.has_reference.then_some(&table.reference));
        let variants = table.variants.iter().map(|(sizes, _)| sizes);
        all.extend(variants.filter(|it| !table.has_reference || it.name != table.reference.name));
        let mut remarks = String::new();
        for Sizes { name, is_calibrated, adapters, .. } in &all {
            remarks.extend(is_calibrated.then(|| format!("- `{name}` was quantized with calibration.\n")));
            remarks.extend(adapters.iter().map(|it| {
                format!(
                    "- `{name}` has the adapter `{}` merged in, at {}.\n",
                    files::one_line(&it.name).replace('`', "'"),
                    it.strength
                )
            }));
        }
        let command = |Sizes { name, .. }: &Sizes| match &self.repository {
            Some(repository) => format!("{program} --model {repository}:{name} {request}\n"),
            None => format!("{program} --model . --variant {name} {request}\n"),
        };
        format!(
            "---\nlicense: other\nlicense_name: {slug}\nlicense_link: {licence_url}\nbase_model: {base}\n\
             base_model_relation: quantized\npipeline_tag: {task}\ntags:\n- gguf\n- m3\n---\n\n\
             # GGUF variants of {name}\n\n\
             These are conversions of [{base}]({url}), made by `m3-convert`. {running}\n\n```sh\n{commands}```\n\n{remarks}\n\
             ## Sizes and accuracy\n\n{table}\n\n![KL against size]({plot})\n\n\
             Each variant was fed the codes of `{reference}` ({material}), on {how}. {origin}KL is the divergence of its predictions \
             from the reference's, in nats, so lower is better; argmax is how often both find the same code likeliest. \
             These are distances, and not the result of a listening test. GPU memory is an estimate for {SECONDS} s of \
             audio with the whole model loaded.\n\n\
             ## Licence\n\nThe weights are under the [{licence}]({licence_url}). {terms}\n",
            slug = credit.licence.to_lowercase().replace(' ', "-"),
            licence = credit.licence,
            licence_url = credit.licence_url(),
            base = credit.repository,
            name = credit.name,
            url = credit.url(),
            terms = credit.terms,
            running = match self.repository {
                Some(_) => "One command fetches a variant and runs it:",
                None => "In this folder, one command runs a variant:",
            },
            commands = String::from_iter(all.into_iter().map(command)),
            table = table.markdown(),
            plot = files::name_of(&self.plot),
            reference = table.reference.name,
            origin = match table.has_reference {
                true => String::new(),
                false => format!(
                    "That reference is a variant of another package, {}. ",
                    files::one_line(&table.reference.origin)
                ),
            },
            material = table.material(),
        )
    }
}

fn plot(table: &Table) -> Result<String> {
    let (unit, scale) = if table.reference.bytes < 1_000_000_000 { ("MB", 1e6) } else { ("GB", 1e9) };
    // A logarithmic axis has no place for a variant that is identical.
    let measured = table.variants.iter().filter(|(_, results)| results.semantic.kl > 0.0);
    let points = Vec::from_iter(measured.map(|(it, results)| (it.bytes as f64 / scale, results.semantic.kl, &it.name)));
    let span = |values: Vec<f64>| {
        let [least, most] = [f64::min, f64::max].map(|pick| values.iter().copied().reduce(pick).unwrap_or(1.0));
        (least, most)
    };
    let (left, right) = span(points.iter().map(|point| point.0).collect());
    let (low, high) = span(points.iter().map(|point| point.1).collect());
    let margin = 0.1 * (right - left) + 0.02 * right;

    let mut svg = String::new();
    {
        let area = SVGBackend::with_string(&mut svg, (640, 400)).into_drawing_area();
        area.fill(&WHITE)?;
        let decades = 10f64.powf((low / 1.2).log10().floor())..10f64.powf((high * 1.2).log10().ceil());
        let mut chart = ChartBuilder::on(&area)
            .margin(20)
            .x_label_area_size(45)
            .y_label_area_size(65)
            .build_cartesian_2d(left - margin..right + 2.0 * margin, decades.log_scale())?;
        chart
            .configure_mesh()
            .light_line_style(TRANSPARENT)
            .label_style(("sans-serif", 16))
            .x_labels(6)
            .x_desc(format!("Size, {unit}"))
            .y_desc(format!("KL from {}, nats", table.reference.name))
            .y_label_formatter(&|kl| format!("{kl:.0e}"))
            .draw()?;
        chart.draw_series(points.iter().map(|&(size, kl, name)| {
            // Types of one width lie close together.
            let is_crowded = points.iter().any(|other| other.1 > kl && other.1 < 1.3 * kl);
            let label = Text::new(name.clone(), (8, if is_crowded { 3 } else { -16 }), ("sans-serif", 16));
            EmptyElement::at((size, kl)) + Circle::new((0, 0), 5, BLUE.filled()) + label
        }))?;
        area.present()?;
    }
    Ok(svg)
}

/// `OWNER/NAME`, if a model is named by its address on the hub.
pub fn repository_of(model: &Path) -> Option<String> {
    Some(m3_model::hub::Address::parse(model).ok()??.id)
}
