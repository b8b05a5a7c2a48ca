//! The progress events of a render.

use std::fmt;
use std::time::Duration;

use crate::Branches;

/// A part of a render. The last two come once for each image. A cached prompt skips the text encoder's stages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "cli", derive(serde::Serialize, serde::Deserialize), serde(rename_all = "snake_case"))]
#[non_exhaustive]
pub enum Stage {
    /// Opening the device and loading its kernels.
    OpenDevice,
    /// Loading the text encoder's resident weights. It counts bytes.
    LoadEncoder,
    /// Running the text encoder. It counts the bytes that are streamed.
    Encode,
    /// Running the VAE's encoder on the pictures that are not cached. It counts them.
    EncodePictures,
    /// Loading what is left of the transformer and the VAE, which start to load beside the encoder. It counts bytes.
    LoadModel,
    /// Allocating the workspace, and computing what all steps share.
    Prepare,
    /// Running the transformer. It counts steps.
    Denoise,
    /// Running the VAE.
    Decode,
}

impl fmt::Display for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::OpenDevice => "open device",
            Self::LoadEncoder => "load encoder",
            Self::Encode => "encode",
            Self::EncodePictures => "encode input",
            Self::LoadModel => "load model",
            Self::Prepare => "prepare",
            Self::Denoise => "denoise",
            Self::Decode => "decode",
        })
    }
}

/// An event for the callback of [`Job::start`](crate::Job::start).
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "cli", derive(serde::Serialize, serde::Deserialize), serde(rename_all = "snake_case"))]
#[non_exhaustive]
pub enum Progress {
    /// A stage has begun, or has advanced.
    #[non_exhaustive]
    Running {
        /// The stage.
        stage: Stage,
        /// The units of work done so far.
        done: u64,
        /// The units of work in all, or 1 if the stage has nothing to count.
        total: u64,
    },
    /// A stage's work is complete, on the device too.
    #[non_exhaustive]
    Finished {
        /// The stage.
        stage: Stage,
        /// The wall time since the stage began.
        elapsed: Duration,
    },
    /// Each step will follow a negative prompt as well as the prompt.
    #[non_exhaustive]
    Guided {
        /// How the two prompts are run, given the memory that is free.
        branches: Branches,
    },
}
