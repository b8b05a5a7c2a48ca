//! One file, from wherever an earlier try left off until it is whole and verified.

use std::io::Read;

use ureq::http::Method;

use super::client::Reply;
use super::content::{Hash, Span, header};
use super::failure::{Backoff, FEW_TRIES, Failure};
use super::partial::Source;
use super::{Client, Content, Download, Partial, RemoteFile, Report};
use crate::Result;
use crate::io::web::describe;

const BUFFER_BYTES: usize = 256 << 10;

/// How a page or an error starts, in lower case. No model or tokenizer does.
const MARKUP: [&str; 6] = ["<!doctype", "<html", "<head", "<body", "<?xml", "<!--"];

impl Client<'_> {
    /// Fills `partial` with a file for which [`Self::head`] returned `reported`.
    pub fn download(&self, file: RemoteFile, reported: &Content, partial: &mut Partial, report: Report) -> Result<()> {
        partial.resume(report)?;
        let mut transfer = Transfer { client: self, file, reported, partial, report };
        let mut mismatches = Backoff::default();
        loop {
            let content = transfer.complete()?;
            let Err(failure) = transfer.verify(&content) else { return Ok(()) };
            if matches!(failure, Failure::Remote { .. }) {
                transfer.partial.discard()?;
            }
            mismatches.pause(file, failure, transfer.report)?;
        }
    }
}

/// Describes a failure that a proxy or a mirror may have caused.
fn in_transit(tries: u32, cause: impl std::fmt::Display) -> Failure {
    Failure::new(tries, cause, "Try again; if it lasts, suspect the proxy or the mirror in HF_ENDPOINT")
}

struct Transfer<'a> {
    client: &'a Client<'a>,
    file: RemoteFile<'a>,
    reported: &'a Content,
    partial: &'a mut Partial,
    report: Report<'a>,
}

impl Transfer<'_> {
    fn complete(&mut self) -> Result<Content> {
        let (mut backoff, mut furthest) = (Backoff::default(), self.partial.len());
        loop {
            let failure = match self.open().and_then(|reply| self.receive(reply)) {
                Ok(content) => return Ok(content),
                Err(failure) => failure,
            };
            // Only new bytes count, or a server that ignores ranges and always breaks off would be tried for ever.
            if self.partial.len() > furthest {
                (backoff, furthest) = (Backoff::default(), self.partial.len());
            }
            backoff.pause(self.file, failure, self.report)?;
        }
    }

    /// Requests the bytes that follow the partial file's end. It may have to empty that file first.
    fn open(&mut self) -> Result<Reply, Failure> {
        let start = if self.partial.source().is_some() { self.partial.len() } else { 0 };
        let mut reply = self.client.request(Method::GET, self.file, start)?;
        reply.content.fill(self.reported);
        let Content { bytes, hash, version } = &reply.content;
        let id = hash.as_ref().map(Hash::hex).or(version.as_deref()).or(self.file.sha256);
        let source = id.map(|id| Source { id: id.to_owned(), bytes: *bytes });

        if let Some(encoding) = header(&reply.response, "content-encoding").filter(|&name| name != "identity") {
            return Err(in_transit(1, format_args!("the server encoded it as {encoding}, unasked")));
        }
        let span = Span::of(&reply.response);
        let sizes = span.and_then(|span| span.total).zip(*bytes);
        if let Some((sent, bytes)) = sizes.filter(|(sent, bytes)| sent != bytes) {
            let cause = format!("the hub says that it has {bytes} bytes, but the server sends {sent}");
            return Err(in_transit(FEW_TRIES, cause));
        }
        match span.map(|span| span.start) {
            Some(0) => self.partial.restart(source)?,
            Some(sent) if sent == start && source.as_ref() == self.partial.source() => {}
            _ if start == 0 => return Err(in_transit(FEW_TRIES, "the server sent only a part of it")),
            // The file has changed on the hub, or the server has misread the range.
            _ => {
                drop(reply);
                self.partial.discard()?;
                return self.open();
            }
        }
        Ok(reply)
    }

    fn receive(&mut self, Reply { response, content }: Reply) -> Result<Content, Failure> {
        let remaining = content.bytes.map_or(u64::MAX, |bytes| bytes.saturating_sub(self.partial.len()));
        let (mut body, mut buffer) = (response.into_body().into_reader().take(remaining), vec![0; BUFFER_BYTES]);
        loop {
            let done = self.partial.len();
            let size = content.bytes.or(self.file.bytes);
            let (total, has_size) = (size.unwrap_or(0).max(done), size.is_some());
            (self.report)(Download::Running { path: self.partial.target(), done, total, has_size })?;
            let broke = |how: &str| Failure::interrupted(format_args!("the connection broke at byte {done}: {how}"));
            match body.read(&mut buffer) {
                Ok(0) if content.bytes.is_some_and(|bytes| done < bytes) => return Err(broke("the server closed it")),
                Ok(0) => return Ok(content),
                Ok(count) => self.partial.append(&buffer[..count])?,
                Err(error) => return Err(broke(&describe(error.into()))),
            }
        }
    }

    fn verify(&self, content: &Content) -> Result<(), Failure> {
        let head = String::from_utf8_lossy(&self.partial.head()?).to_lowercase();
        let text = head.trim_start_matches('\u{feff}').trim_start();
        if MARKUP.iter().any(|start| text.starts_with(start)) {
            return Err(Failure::web_page());
        }
        if head.is_empty() || head.starts_with("version https://git-lfs") {
            let sent = if head.is_empty() { "an empty file" } else { "a Git LFS pointer" };
            return Err(in_transit(1, format_args!("the server sent {sent} in its place")));
        }
        let listed = self.file.sha256.map(|hex| Hash::Sha256(hex.to_owned()));
        match (&content.hash, &listed) {
            // It is tried once more, since the damage may be in an earlier part, or may have happened in transit.
            (Some(hash), _) if !self.partial.has_hash(hash)? => {
                let cause = format!("it arrived corrupt, without the hash {} that the hub reports", hash.hex());
                Err(in_transit(2, cause))
            }
            (None, Some(hash)) if !self.partial.has_hash(hash)? => Err(Failure::permanent(
                format_args!("the server reports no hash, and it does not have the known hash {}", hash.hex()),
                "It is corrupt or has been replaced: try again, or name another hub in HF_ENDPOINT",
            )),
            (None, None) if content.bytes.is_none() && Some(self.partial.len()) != self.file.bytes => {
                Err(in_transit(1, "the server reports no hash or size, and it does not have the known size"))
            }
            _ => Ok(()),
        }
    }
}
