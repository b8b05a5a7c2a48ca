//! The diffusion transformer: from the tokens of a latent and of its conditioning to a velocity.

mod backbone;
mod cache;
mod controlnet;
mod load;
mod model;
mod modulation;
pub mod names;
mod pass;
mod spec;
mod targets;

pub use self::cache::StepCache;
pub use self::controlnet::{ControlContext, ControlNet, Residuals};
pub use self::model::{Context, StepInput, Transformer};
pub use self::pass::{Position, Positions, Prompts};
pub use self::spec::{BlockForm, BlockSpec, Mlp, Stream, TransformerSpec};
