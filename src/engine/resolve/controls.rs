//! The rules for a request's control and Redux pictures.

use std::ops::Range;
use std::sync::Arc;

use super::ModelFiles;
use super::range::within;
use crate::base::message::{Message, Setting, message};
use crate::flux::models::{ControlInput, InputChannels, Kind, Part};
use crate::flux::nn::transformer::ControlNet;
use crate::{Control, Error, Preprocess, Redux, Request, Result};

/// Refuses a picture that the model cannot read, the lack of one that it needs, and settings out of range.
pub fn check(request: &Request, model_files: &ModelFiles) -> Result<()> {
    let (Request { controls, redux, .. }, kind, name) = (request, model_files.model.kind, model_files.source.name());
    let (flag, reads_channels) = (Setting::CONTROL, kind.profile().input_channels == Some(InputChannels::Control));
    let own = controls.iter().zip(&model_files.controlnets).filter(|(_, network)| network.is_none());
    let given = [(flag, controls.len(), Control::MAX_COUNT), (Setting::REDUX, redux.len(), Redux::MAX_COUNT)];
    for (setting, count, most) in given.into_iter().filter(|&(_, count, _)| count > 0) {
        if !kind.profile().add_ons {
            let fix = message!("Give the picture with {}, or use a FLUX.1 model", Setting::REFERENCE);
            return Err(Error::request(message!("{kind} takes no {}", setting)).and(fix));
        } else if count > most {
            return Err(Error::request(message!("{} names {count} pictures, and the limit is {most}", setting)));
        }
    }
    let refusal: Option<Message> = match Vec::from_iter(own.map(|(control, _)| control))[..] {
        [] if reads_channels => Some(message!("{kind} needs a control picture. Give one with {}", flag)),
        [] if model_files.own_add_on() == Some(Part::ControlNet) && controls.is_empty() => {
            Some(message!("{name} needs a control picture. Give one with {}", flag))
        }
        _ if model_files.own_add_on() == Some(Part::Redux) && redux.is_empty() => {
            Some(message!("{name} needs a picture. Give one with {}", Setting::REDUX))
        }
        [] => None,
        _ if !reads_channels => Some(message!(
            "{kind} cannot read {} by itself. Add {} flux-controlnet, or use flux-canny or flux-depth, or the LoRA of either",
            flag,
            Setting::CONTROL_MODEL
        )),
        [control] if kind == Kind::Depth && control.preprocess == Preprocess::Canny => Some(message!(
            "{kind} reads a depth map, not edges. Leave out {}, or use flux-canny",
            Setting::CONTROL_PREPROCESS
        )),
        [control] => controlnet_setting(control).map(|setting| {
            message!(
                "{} is for a ControlNet, and {kind} reads its picture itself. Leave it out, and change {} instead",
                setting,
                Setting::GUIDANCE
            )
        }),
        _ => Some(message!("{kind} reads one {}. For several, use a ControlNet with {}", flag, Setting::CONTROL_MODEL)),
    };
    refusal.map_or(Ok(()), |refusal| Err(Error::request(refusal)))?;
    for control in controls {
        within(Setting::CONTROL_SCALE, control.scale, 0.0..=10.0)?;
        within(Setting::CONTROL_START, control.start, 0.0..=1.0)?;
        within(Setting::CONTROL_END, control.end, 0.0..=1.0)?;
    }
    redux.iter().try_for_each(|redux| within(Setting::REDUX_SCALE, redux.scale, 0.0..=10.0).map(drop))
}

/// Returns the first of a control's settings for a ControlNet that is not at its default.
fn controlnet_setting(control: &Control) -> Option<Setting> {
    let settings = [
        (Setting::CONTROL_SCALE, control.scale != 1.0),
        (Setting::CONTROL_START, control.start != 0.0),
        (Setting::CONTROL_END, control.end != 1.0),
        (Setting::CONTROL_MODE, control.mode.is_some()),
    ];
    settings.into_iter().find_map(|(setting, is_set)| is_set.then_some(setting))
}

/// Returns the steps, of so many, that lie wholly within a control's share of them.
fn window(control: &Control, steps: usize) -> Result<Range<usize>> {
    let (share, Control { start, end, .. }) = (|step: usize| step as f64 / steps as f64, control);
    let mut within = (0..steps).filter(|&step| share(step) >= *start && share(step + 1) <= *end);
    let Some(first) = within.next() else {
        let window = message!("{} {start} and {} {end}", Setting::CONTROL_START, Setting::CONTROL_END);
        return Err(Error::request(message!("{} hold none of the {steps} steps. Move them apart", window)));
    };
    Ok(first..first + 1 + within.count())
}

/// Binds a control to its ControlNet, which is called `name`, for a render of so many `steps`.
pub fn bind(
    control: &Control,
    network: &Arc<ControlNet>,
    name: &str,
    steps: usize,
    warnings: &mut Vec<Message>,
) -> Result<ControlInput> {
    let (setting, edges) = (Setting::CONTROL_MODE, (control.preprocess == Preprocess::Canny).then_some(0));
    let mode = match (network.modes(), control.mode.or(edges)) {
        (0, _) => {
            warnings.extend(control.mode.map(|_| message!("{} has no effect: {name} has no modes", setting)));
            None
        }
        (count, Some(mode)) => Some(within(setting, mode, 0..=count - 1)?),
        (_, None) => {
            let modes =
                Vec::from_iter((0..).zip(Control::MODES).map(|(index, mode)| format!("{mode} ({index})"))).join(", ");
            let fix = message!("Give {} as one of {modes}", setting);
            return Err(Error::request(format_args!("{name} must be told what its picture is")).and(fix));
        }
    };
    Ok(ControlInput { network: network.clone(), scale: control.scale, mode, steps: window(control, steps)? })
}
