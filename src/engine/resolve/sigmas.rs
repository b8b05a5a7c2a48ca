//! The noise levels of a request, from the model's schedule or from its own times and shift.

use super::ModelFiles;
use super::range::within;
use crate::base::message::{Setting, message};
use crate::flux::models::Sampling;
use crate::flux::models::schedule::{Schedule, Shift};
use crate::{Error, Request, Result};

/// Returns the times that a request gives its steps, which may be none. Other tools end the list with a 0.
pub fn given_times(request: &Request) -> Result<&[f64]> {
    request.shift.map(|shift| within(Setting::SHIFT, shift, 0.01..=100.0)).transpose()?;
    let times = request.sigmas.strip_suffix(&[0.0]).filter(|times| !times.is_empty()).unwrap_or(&request.sigmas);
    let (setting, count, most) = (Setting::SIGMAS, times.len(), Sampling::MAX_STEPS);
    let refusal = match request.steps {
        _ if count > most => message!("{} has {count} values, and the limit is {most}", setting),
        _ if !times.iter().all(|&time| time > 0.0 && time <= 1.0) || !times.is_sorted_by(|high, low| high > low) => {
            message!("{} must fall from at most 1 to above 0, as in 1,0.6,0.25", setting)
        }
        Some(steps) if count > 0 && steps as usize != count => {
            message!("{} sets {count} steps, but {} is {steps}. Leave that out", setting, Setting::STEPS)
        }
        _ => return Ok(times),
    };
    Err(Error::request(refusal))
}

/// Returns the noise level before each of `steps` and after the last, for an image of `tokens`.
pub fn levels(request: &Request, model_files: &ModelFiles, steps: usize, tokens: usize) -> Result<Vec<f32>> {
    let schedule = request.shift.map_or(model_files.schedule, |shift| Schedule::shifted(Shift::Fixed(shift)));
    let times = given_times(request)?;
    let levels = if times.is_empty() { schedule.sigmas(steps, tokens) } else { schedule.sigmas_at(times, tokens) };
    match levels.is_sorted_by(|high, low| high > low && *high <= 1.0) {
        true => Ok(levels),
        false if times.is_empty() => Err(model_files.index.unusable_schedule()),
        false => {
            Err(Error::request(message!("{} has values that are equal once shifted. Move them apart", Setting::SIGMAS)))
        }
    }
}
