//! Runs a resolved request on a device: it encodes the inputs, loads the weights, denoises and decodes.

mod denoise;
mod devices;
mod encodings;
mod executor;
mod load;
mod preview;
mod reporter;
mod resident;

pub use denoise::Denoiser;
pub use executor::Executor;
pub use reporter::Reporter;
