//! The settings that repeat for a request's control and Redux pictures, as flags and as fields give them.

use crate::base::message::{Setting, message};
use crate::{Control, Error, Picture, Preprocess, Redux, Request, Result};

/// Each list of settings has one value for each picture, one for all of them, or none.
#[derive(Clone, Default)]
pub struct Steering {
    pub controls: Vec<Picture>,
    pub models: Vec<String>,
    pub preprocess: Vec<Preprocess>,
    pub scales: Vec<f32>,
    pub starts: Vec<f64>,
    pub ends: Vec<f64>,
    pub modes: Vec<usize>,
    pub redux: Vec<Picture>,
    pub redux_scales: Vec<f32>,
}

impl Steering {
    /// Fills each list that is empty from `defaults`, where there are pictures for it.
    pub fn or(mut self, defaults: &Self) -> Self {
        fn fill<T: Clone>(own: &mut Vec<T>, default: &[T]) {
            if own.is_empty() {
                *own = default.into();
            }
        }
        fill(&mut self.controls, &defaults.controls);
        fill(&mut self.redux, &defaults.redux);
        if !self.controls.is_empty() {
            fill(&mut self.models, &defaults.models);
            fill(&mut self.preprocess, &defaults.preprocess);
            fill(&mut self.scales, &defaults.scales);
            fill(&mut self.starts, &defaults.starts);
            fill(&mut self.ends, &defaults.ends);
            fill(&mut self.modes, &defaults.modes);
        }
        if !self.redux.is_empty() {
            fill(&mut self.redux_scales, &defaults.redux_scales);
        }
        self
    }

    /// Gives a request these controls and Redux pictures.
    pub fn add_to(self, request: &mut Request) -> Result<()> {
        let mut controls = Vec::from_iter(self.controls.into_iter().map(Control::new));
        let (all, of) = (&mut controls[..], Setting::CONTROL);
        spread(all, of, &self.models, Setting::CONTROL_MODEL, |control, model| control.model = Some(model))?;
        spread(all, of, &self.preprocess, Setting::CONTROL_PREPROCESS, |control, how| control.preprocess = how)?;
        spread(all, of, &self.scales, Setting::CONTROL_SCALE, |control, scale| control.scale = scale)?;
        spread(all, of, &self.starts, Setting::CONTROL_START, |control, start| control.start = start)?;
        spread(all, of, &self.ends, Setting::CONTROL_END, |control, end| control.end = end)?;
        spread(all, of, &self.modes, Setting::CONTROL_MODE, |control, mode| control.mode = Some(mode))?;
        (request.controls, request.redux) = (controls, self.redux.into_iter().map(Redux::new).collect());
        spread(&mut request.redux, Setting::REDUX, &self.redux_scales, Setting::REDUX_SCALE, |it, scale| {
            it.scale = scale
        })
    }
}

/// Sets one of `values` on each of `items`, which `of` named.
fn spread<T, V: Clone>(items: &mut [T], of: Setting, values: &[V], setting: Setting, set: fn(&mut T, V)) -> Result<()> {
    let refusal = match (items.len(), values.len()) {
        (0, 1..) => message!("{} needs a picture. Give one with {}", setting, of),
        (count, given @ 2..) if given != count => {
            message!(
                "there are {given} of {} and {count} of {}. Give one for each picture, or one for all",
                setting,
                of
            )
        }
        _ => {
            items.iter_mut().zip(values.iter().cycle()).for_each(|(item, value)| set(item, value.clone()));
            return Ok(());
        }
    };
    Err(Error::request(refusal))
}

/// Parses the number or the name of a Union ControlNet's mode.
pub fn control_mode(text: &str) -> Result<usize, String> {
    let name = text.trim().to_ascii_lowercase().replace(['_', ' '], "-").replace("gray", "grey");
    let named = Control::MODES.iter().position(|mode| *mode == name);
    named.or(name.parse().ok()).ok_or_else(|| format!("expected a number, or one of {}", Control::MODES.join(", ")))
}
