//! A running `fluxcore serve`, and a client for it that can also misbehave.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use base64::Engine;
use serde_json::{Value, json};

use super::{Run, Running};

pub struct Served<'a> {
    pub process: Running<'a>,
    pub client: Client,
}

#[derive(Clone)]
pub struct Client {
    address: String,
    headers: String,
}

pub struct Reply {
    pub status: u16,
    head: String,
    pub body: Vec<u8>,
}

/// On the CPU and any free port, with the demo as its default.
pub fn server() -> Run {
    Run::of(&["serve"]).set("--device", "cpu").set("--port", "0").set("--model", "demo")
}

/// A request that takes milliseconds.
pub fn small(seed: u64) -> Value {
    json!({"prompt": "a red circle", "width": 32, "height": 16, "steps": 1, "seed": seed})
}

/// The same from `fluxcore run`.
pub fn small_run(seed: u64) -> Run {
    Run::demo("a red circle")
        .set("--width", "32")
        .set("--height", "16")
        .set("--steps", "1")
        .set("--seed", seed.to_string())
}

pub fn with(mut request: Value, more: Value) -> Value {
    request.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    request
}

/// About a minute of work on two cores, in steps of under a second.
pub fn endless() -> String {
    json!({"prompt": "a red circle", "width": 1024, "height": 1024, "steps": 100}).to_string()
}

pub fn base64(bytes: &[u8]) -> String {
    base64::prelude::BASE64_STANDARD.encode(bytes)
}

pub fn from_base64(text: &Value) -> Vec<u8> {
    base64::prelude::BASE64_STANDARD.decode(text.as_str().unwrap()).unwrap()
}

impl<'a> Served<'a> {
    pub fn start(run: &'a Run) -> Self {
        let mut process = run.start();
        let outcome = process.wait_for(|outcome| outcome.stdout.ends_with(b"\n"));
        let client = Client::of(outcome.paths().first().unwrap_or_else(|| panic!("it did not start\n{outcome}")));
        Self { process, client }
    }
}

impl Client {
    /// For the server that printed this line.
    pub fn of(line: &str) -> Self {
        let address = line.strip_prefix("listening on http://").unwrap().to_owned();
        Self { headers: format!("Host: {address}\r\n"), address }
    }

    pub fn address(&self) -> &str {
        &self.address
    }

    pub fn with_header(&self, name: &str, value: &str) -> Self {
        let others = if name == "Host" { "" } else { &self.headers };
        Self { headers: format!("{others}{name}: {value}\r\n"), ..self.clone() }
    }

    pub fn connect(&self) -> TcpStream {
        let stream = TcpStream::connect(&self.address).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
        stream
    }

    /// Sends the head of a request, whose body is to have `length` bytes.
    pub fn open(&self, route: &str, length: usize) -> TcpStream {
        let mut stream = self.connect();
        let head = format!("{route} HTTP/1.1\r\n{}Connection: close\r\nContent-Length: {length}\r\n\r\n", self.headers);
        stream.write_all(head.as_bytes()).unwrap();
        stream
    }

    /// Sends a whole request, such as `POST /api/generate`, and reads nothing yet.
    pub fn begin(&self, route: &str, body: impl AsRef<[u8]>) -> TcpStream {
        let mut stream = self.open(route, body.as_ref().len());
        stream.write_all(body.as_ref()).unwrap();
        stream
    }

    pub fn send(&self, route: &str, body: impl AsRef<[u8]>) -> Reply {
        Reply::read(self.begin(route, body))
    }

    pub fn get(&self, path: &str) -> Reply {
        self.send(&format!("GET {path}"), "")
    }

    pub fn post(&self, path: &str, body: &Value) -> Reply {
        self.send(&format!("POST {path}"), body.to_string())
    }

    pub fn generate(&self, body: &Value) -> Reply {
        self.post("/api/generate", body)
    }

    #[track_caller]
    pub fn wait_for_status(&self, condition: impl Fn(&Value) -> bool) -> Value {
        let started = Instant::now();
        loop {
            let status = self.get("/api/status").json();
            if condition(&status) {
                return status;
            }
            assert!(started.elapsed() < Duration::from_secs(60), "{status}");
            std::thread::sleep(Duration::from_millis(10));
        }
    }
}

impl Reply {
    pub fn read(mut stream: TcpStream) -> Self {
        let mut bytes = Vec::new();
        stream.read_to_end(&mut bytes).unwrap();
        let end = bytes.windows(4).position(|four| four == b"\r\n\r\n").expect("an answer");
        let (head, mut rest) = (String::from_utf8(bytes[..end].to_vec()).unwrap(), &bytes[end + 4..]);
        let mut reply = Self { status: head[9..12].parse().unwrap(), head, body: vec![] };
        while reply.header("transfer-encoding") == Some("chunked") && !rest.is_empty() {
            let line = rest.iter().position(|&byte| byte == b'\r').unwrap();
            let length = usize::from_str_radix(str::from_utf8(&rest[..line]).unwrap(), 16).unwrap();
            reply.body.extend(&rest[line + 2..][..length]);
            rest = &rest[line + length + 4..];
        }
        reply.body.extend(rest);
        reply
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.head.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_else(|_| panic!("{}\n{}", self.head, self.text()))
    }

    #[track_caller]
    pub fn image(self) -> Vec<u8> {
        assert_eq!(self.status, 200, "{}", self.text());
        self.body
    }

    /// The name and the data of each server-sent event.
    pub fn events(&self) -> Vec<(String, Value)> {
        let event = |text: &str| {
            let (name, data) = text.strip_prefix("event: ")?.split_once("\ndata: ")?;
            Some((name.into(), serde_json::from_str(data).unwrap()))
        };
        self.text().split("\n\n").filter_map(event).collect()
    }

    /// In mold's shape.
    #[track_caller]
    pub fn assert_error(&self, status: u16, code: &str, words: &str) {
        let body = self.json();
        let is_right = self.status == status && body["code"] == code && body["error"].as_str().unwrap().contains(words);
        assert!(is_right, "expected {status} {code} with {words:?}, and got {} {body}", self.status);
    }
}
