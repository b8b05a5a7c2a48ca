//! Fits a render into the available memory. It touches no device and reads no weights.
//!
//! It gives things up in order of their cost: weights that are converted at load, workspaces that are kept for the next
//! request, a resident encoder, the weights that are used once for each request, batched guidance, resident blocks, the
//! kept keys of references, and last a whole decode, which alone changes the image.

mod budget;
mod conversion;
mod fast;
mod host;
mod planner;
mod render_plan;
mod report;

pub use budget::{Held, MemoryBudget};
pub use planner::{Backends, Planner};
pub use render_plan::RenderPlan;
pub use report::PlanReport;
