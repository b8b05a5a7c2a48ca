//! `fluxcore info`.

use std::path::Path;

use serde::Serialize;

use super::models_args::InfoArgs;
use super::{config, console, image_info};
use crate::engine::resolve::inspect::{self, Inspection, PartReport};
use crate::engine::resolve::is_pipeline;
use crate::flux::models::catalogue::Tag;
use crate::flux::models::{Guidance, Profile, demo};
use crate::{ByteSize, Engine, Result};

#[derive(Serialize)]
struct ModelReport {
    name: String,
    /// Only a tag has a description and a licence.
    description: Option<&'static str>,
    licence: Option<&'static str>,
    downloaded: bool,
    /// Whether every network is there, passes its loader, and fits the others.
    loads: bool,
    /// Why networks that each load do not fit together.
    problem: Option<String>,
    default_steps: u32,
    default_guidance: f32,
    capabilities: Profile,
    parts: Vec<PartReport>,
}

pub fn info(args: InfoArgs) -> Result<()> {
    if let Some(image) = image_info::open(&args.model)? {
        return image_info::show(&image, args.json);
    }
    let (request, options) = args.files.resolve(&args.model, "", config::default_options());
    let (engine, tag, path) = (Engine::new(options), Tag::parse(&args.model).ok(), Path::new(&args.model));
    if tag.is_none() && args.model != demo::NAME && path.exists() && !is_pipeline(path) {
        let inspection = inspect::file(engine.store(), path, &request)?;
        let lines = [(String::from("path"), inspection.path.clone())].into_iter().chain(describe(&inspection, "kind"));
        return print(args.json, &inspection, lines.collect());
    }

    let model_files = engine.model_files(&request)?;
    let (model, parts) = (model_files.model, inspect::parts(engine.store(), &model_files));
    let mut capabilities = *model.kind.profile();
    if args.model == demo::NAME {
        capabilities.recommended_sizes = &[[demo::SIDE; 2]];
    }
    let mut networks = parts.iter().filter(|part| part.part.is_network());
    let each_loads = networks.all(|part| part.checkpoint.as_ref().is_some_and(|checkpoint| checkpoint.loads));
    let assembled = each_loads.then(|| inspect::assembly(&engine.model_cache, model_files, &request));
    let problem = assembled.and_then(Result::err).map(|error| error.to_string());
    let report = ModelReport {
        name: tag.map_or(args.model, |tag| tag.to_string()),
        description: tag.map(|tag| &*tag.model.description),
        licence: tag.map(|tag| &*tag.model.licence),
        downloaded: parts.iter().flat_map(|part| &part.files).all(|file| file.present),
        loads: each_loads && problem.is_none(),
        problem,
        default_steps: model.steps,
        default_guidance: model.guidance,
        capabilities,
        parts,
    };
    print(args.json, &report, report.lines())
}

type Line = (String, String);

impl ModelReport {
    fn lines(&self) -> Vec<Line> {
        let Self { default_steps, default_guidance, capabilities: profile, .. } = self;
        let guidance = match profile.guidance {
            Guidance::Ignored => "no guidance".into(),
            Guidance::Embedded => format!("guidance {default_guidance}"),
            Guidance::ClassifierFree => format!("guidance {default_guidance}, with a negative prompt"),
        };
        let sizes = Vec::from_iter(profile.recommended_sizes.iter().map(|[width, height]| format!("{width}x{height}")));
        let facts = [
            ("model", Some(self.name.clone())),
            ("kind", Some(profile.title.into())),
            ("about", self.description.map(str::to_owned)),
            ("licence", self.licence.map(str::to_owned)),
            ("defaults", Some(format!("{default_steps} steps, {guidance}"))),
            ("sizes", Some(sizes.join(", "))),
            ("problem", self.problem.clone()),
        ];
        let mut lines = Vec::from_iter(facts.into_iter().filter_map(|(label, text)| Some((label.into(), text?))));
        for PartReport { part, files, checkpoint, problem } in &self.parts {
            lines.push(Line::default());
            lines.extend(files.iter().map(|file| {
                let gated = if file.gated { ", gated" } else { "" };
                let size = file.bytes.map_or("a file of unknown size".into(), |bytes| ByteSize(bytes).to_string());
                let state = match (file.present, file.repo) {
                    (true, _) => String::new(),
                    (false, Some(repo)) => format!(" (to download: {size} from {repo}{gated})"),
                    (false, None) => " (missing)".into(),
                };
                (part.name().to_owned(), format!("{}{state}", file.path))
            }));
            let label = if files.is_empty() { part.name() } else { "" };
            lines.extend(checkpoint.iter().flat_map(|found| describe(found, label)));
            lines.extend(problem.iter().map(|problem| ("problem".into(), problem.clone())));
        }
        lines
    }
}

fn describe(found: &Inspection, label: &str) -> Vec<Line> {
    let mut formats = Vec::from_iter(&found.formats);
    formats.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
    let formats = Vec::from_iter(formats.into_iter().map(|(name, _)| name.as_str())).join(", ");
    let size = match found.parameters as f64 {
        count if count < 1e9 => format!("{:.1} million", count / 1e6),
        count => format!("{:.1} billion", count / 1e9),
    };
    let mut lines = vec![
        (label.into(), found.identity.clone()),
        (String::new(), format!("{size} parameters in {} tensors: {formats}", found.tensors)),
    ];
    lines.extend(found.bundled.iter().map(|part| ("also holds".into(), part.name().into())));
    lines.push(match &found.problem {
        None => (String::new(), "every tensor that is needed is there".into()),
        Some(problem) => ("problem".into(), problem.clone()),
    });
    lines
}

fn print(json: bool, report: &impl Serialize, lines: Vec<Line>) -> Result<()> {
    if json {
        return console::print_json(report);
    }
    let lines = lines.iter().map(|(label, text)| console::escaped(format!("{label:<15}{text}").trim_end()));
    console::print(&Vec::from_iter(lines).join("\n"))
}
