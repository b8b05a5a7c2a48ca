//! The list of kinds of model. A new kind gets a variant here, and a description in its family's file.

use serde::{Deserialize, Serialize};

use super::{ModelSpec, Profile, flux1, flux2, flux3};

/// Models of one kind are prompted, guided and scheduled alike. Some kinds have the very tensors of another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Kind {
    /// FLUX.1 schnell.
    #[cfg_attr(feature = "cli", value(alias = "flux-schnell"))]
    Schnell,
    /// FLUX.1 dev and its fine-tunes.
    #[serde(rename = "dev")]
    #[cfg_attr(feature = "cli", value(name = "dev", alias = "flux-dev"))]
    Dev1,
    /// FLUX.1 Kontext, which has dev's tensors.
    #[cfg_attr(feature = "cli", value(alias = "flux-kontext"))]
    Kontext,
    /// FLUX.1 Fill.
    #[cfg_attr(feature = "cli", value(alias = "flux-fill"))]
    Fill,
    /// FLUX.1 Canny.
    #[cfg_attr(feature = "cli", value(alias = "flux-canny"))]
    Canny,
    /// FLUX.1 Depth, which has Canny's tensors.
    #[cfg_attr(feature = "cli", value(alias = "flux-depth"))]
    Depth,
    /// FLUX.2 Klein, distilled.
    #[cfg_attr(feature = "cli", value(aliases = ["flux2-klein", "flux2-klein-9b"]))]
    Klein,
    /// FLUX.2 Klein Base, which has Klein's tensors.
    #[cfg_attr(feature = "cli", value(aliases = ["base", "flux2-klein-base", "flux2-klein-base-9b"]))]
    KleinBase,
    /// FLUX.2 Klein KV, which has Klein's tensors.
    #[cfg_attr(feature = "cli", value(aliases = ["kv", "flux2-klein-9b-kv"]))]
    KleinKv,
    /// FLUX.2 Dev.
    #[serde(rename = "flux2-dev")]
    #[cfg_attr(feature = "cli", value(name = "flux2-dev"))]
    Dev2,
    /// FLUX 3 Image Klein, distilled.
    #[serde(rename = "flux3-klein")]
    #[cfg_attr(feature = "cli", value(name = "flux3-klein"))]
    Klein3,
    /// FLUX 3 Image Klein Base.
    #[serde(rename = "flux3-klein-base")]
    #[cfg_attr(feature = "cli", value(name = "flux3-klein-base"))]
    KleinBase3,
}

impl Kind {
    #[doc(hidden)]
    pub fn spec(self) -> &'static ModelSpec {
        match self {
            Self::Schnell => &flux1::SCHNELL,
            Self::Dev1 => &flux1::DEV,
            Self::Kontext => &flux1::KONTEXT,
            Self::Fill => &flux1::FILL,
            Self::Canny => &flux1::CANNY,
            Self::Depth => &flux1::DEPTH,
            Self::Klein => &flux2::KLEIN,
            Self::KleinBase => &flux2::KLEIN_BASE,
            Self::KleinKv => &flux2::KLEIN_KV,
            Self::Dev2 => &flux2::DEV,
            Self::Klein3 => &flux3::KLEIN,
            Self::KleinBase3 => &flux3::KLEIN_BASE,
        }
    }

    pub(crate) fn profile(self) -> &'static Profile {
        &self.spec().profile
    }

    /// Returns the kind that its tensors identify it as.
    pub(crate) fn by_tensors(self) -> Self {
        match self {
            Self::Kontext => Self::Dev1,
            Self::Depth => Self::Canny,
            Self::KleinBase | Self::KleinKv => Self::Klein,
            _ => self,
        }
    }
}

impl std::fmt::Display for Kind {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(self.profile().title)
    }
}
