//! Why a try failed, whether another is worth making, and how long to wait for it.

use std::fmt::Display;
use std::time::{Duration, Instant};

use ureq::http::Response;

use super::content::{header, number};
use super::{Download, RemoteFile, Report};
use crate::io::web::describe;
use crate::{Error, ErrorKind, Result};

/// The most tries in a row that bring no new byte. Their pauses outlast an outage of a minute.
pub const MANY_TRIES: u32 = 9;
/// The most tries for what is more likely a mistake than an outage.
pub const FEW_TRIES: u32 = 3;

const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// The hub counts requests in windows of five minutes.
const LONGEST_ASKED_PAUSE: Duration = Duration::from_secs(330);
/// How often a wait checks whether it is over or cancelled.
pub const TICK: Duration = Duration::from_millis(50);

/// Why a try failed. A local failure is the disk's or a cancellation, and is never tried again.
pub enum Failure {
    Local(Error),
    Remote { cause: String, fix: String, tries: u32, asked_pause: Option<Duration> },
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Local(error)
    }
}

impl Failure {
    pub fn new(tries: u32, cause: impl Display, fix: impl Display) -> Self {
        Self::Remote { cause: cause.to_string(), fix: fix.to_string(), tries, asked_pause: None }
    }

    pub fn permanent(cause: impl Display, fix: impl Display) -> Self {
        Self::new(1, cause, fix)
    }

    pub fn interrupted(cause: impl Display) -> Self {
        Self::new(MANY_TRIES, cause, "Check the network and run the command again, which resumes the download")
    }

    pub fn web_page() -> Self {
        let fix = "Check HF_ENDPOINT, and whether this network or its proxy wants a sign-in";
        Self::permanent("the server sent a web page in its place", fix)
    }

    /// Describes a request that got no response.
    pub fn unreachable(origin: &str, error: ureq::Error, tries: u32) -> Self {
        let tls = match &error {
            ureq::Error::Rustls(error) => Some(error),
            ureq::Error::Io(error) => error.get_ref().and_then(|inner| inner.downcast_ref()),
            _ => None,
        };
        if let Some(error @ rustls::Error::InvalidCertificate(_)) = tls {
            let fix = "If a mirror or a proxy has an authority of its own, name its certificate in SSL_CERT_FILE";
            return Self::permanent(format_args!("{origin} is not trusted: {error}"), fix);
        }
        let fix = "Check the network and any proxy variables, or name a mirror in HF_ENDPOINT";
        Self::new(tries, format_args!("cannot reach {origin}: {}", describe(error)), fix)
    }

    /// Describes a 429 or a 5xx, with the pause that the server asks for.
    pub fn busy<B>(cause: String, response: &Response<B>) -> Self {
        let is_limited = response.status() == 429;
        // As in `"resolvers";r=0;t=55`: no requests remain for 55 seconds. That is rounded, and 0 would spend every try
        // within the window's last second, so a second is added.
        let window = header(response, "ratelimit").filter(|_| is_limited).and_then(|limit| {
            let field = |name| limit.split([';', ',']).find_map(|field| field.trim().strip_prefix(name));
            field("t=").filter(|_| field("r=") == Some("0"))?.parse::<u64>().ok()?.checked_add(1)
        });
        let asked_pause = number(response, "retry-after").max(window).map(Duration::from_secs);
        let when = match asked_pause {
            Some(pause) if pause > LONGEST_ASKED_PAUSE => format!("in {} minutes", pause.as_secs().div_ceil(60)),
            _ => "later".into(),
        };
        let fix = format!("Try again {when}{}", if is_limited { "; the limit is higher with HF_TOKEN" } else { "" });
        Self::Remote { cause, fix, tries: MANY_TRIES, asked_pause }
    }

    pub fn into_error(self, file: RemoteFile) -> Error {
        match self {
            Self::Local(error) => error,
            Self::Remote { cause, fix, .. } => {
                Error::new(ErrorKind::Download, format_args!("cannot download {file}: {cause}")).and(fix)
            }
        }
    }
}

/// Counts failures in a row.
#[derive(Default)]
pub struct Backoff {
    failures: u32,
}

impl Backoff {
    /// Waits until the next try is due, or gives up.
    pub fn pause(&mut self, file: RemoteFile, failure: Failure, report: Report) -> Result<()> {
        self.failures += 1;
        let (cause, pause) = match &failure {
            Failure::Remote { cause, tries, asked_pause, .. }
                if self.failures < *tries && *asked_pause <= Some(LONGEST_ASKED_PAUSE) =>
            {
                (cause, asked_pause.unwrap_or(LONGEST_PAUSE.min(FIRST_PAUSE * 2u32.pow(self.failures - 1))))
            }
            _ => return Err(failure.into_error(file)),
        };
        log::warn!("{}: {cause}. Trying again in {} s", file.name, pause.as_secs_f64());
        let started = Instant::now();
        while started.elapsed() < pause {
            report(Download::Paused)?;
            std::thread::sleep(TICK);
        }
        Ok(())
    }
}
