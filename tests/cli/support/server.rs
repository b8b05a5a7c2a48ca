//! An HTTP server on loopback that answers as a test tells it to, and remembers what it was asked.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use rustls::{ServerConfig, ServerConnection, StreamOwned};

#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    pub path: String,
    pub query: String,
    /// By their names in lower case.
    pub headers: BTreeMap<String, String>,
    pub body: Vec<u8>,
    /// How many earlier requests had this method and path.
    pub repeat: usize,
}

impl Request {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(String::as_str)
    }

    /// Where its range starts.
    pub fn start(&self) -> usize {
        self.header("range")
            .map_or(0, |range| range.trim_start_matches("bytes=").trim_end_matches('-').parse().unwrap())
    }
}

pub struct Answer {
    pub status: u16,
    pub headers: BTreeMap<&'static str, String>,
    pub body: Vec<u8>,
    /// After so many bytes the connection is dropped, or with a gate, is silent until that opens.
    fault: Option<(usize, Option<Gate>)>,
}

impl Answer {
    pub fn new(status: u16) -> Self {
        Self { status, headers: BTreeMap::new(), body: Vec::new(), fault: None }
    }

    pub fn whole(body: impl Into<Vec<u8>>) -> Self {
        Self { body: body.into(), ..Self::new(200) }
    }

    /// The part of a file that a request asks for.
    pub fn ranged(request: &Request, file: &[u8]) -> Self {
        match (request.start(), file.len()) {
            (0, _) => Self::whole(file),
            (start, len) if start >= len => Self::new(416).header("content-range", format!("bytes */{len}")),
            (start, len) => Self { status: 206, ..Self::whole(&file[start..]) }
                .header("content-range", format!("bytes {start}-{}/{len}", len - 1)),
        }
    }

    pub fn header(mut self, name: &'static str, value: impl ToString) -> Self {
        self.headers.insert(name, value.to_string());
        self
    }

    pub fn without(mut self, name: &str) -> Self {
        self.headers.remove(name);
        self
    }

    pub fn dropped_after(self, bytes: usize) -> Self {
        Self { fault: Some((bytes, None)), ..self }
    }

    pub fn held_after(self, bytes: usize, gate: &Gate) -> Self {
        Self { fault: Some((bytes, Some(gate.clone()))), ..self }
    }
}

#[derive(Clone, Default)]
pub struct Gate(Arc<AtomicBool>);

impl Gate {
    pub fn open(&self) {
        self.0.store(true, Ordering::SeqCst);
    }

    pub fn is_open(&self) -> bool {
        self.0.load(Ordering::SeqCst)
    }
}

struct State {
    answer: Box<dyn Fn(&Request) -> Answer + Send + Sync>,
    requests: Mutex<Vec<Request>>,
    stopped: Gate,
}

pub struct Server {
    pub url: String,
    address: SocketAddr,
    state: Arc<State>,
}

impl Server {
    pub fn start(tls: Option<ServerConfig>, answer: impl Fn(&Request) -> Answer + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let url = format!("{}://{address}", if tls.is_some() { "https" } else { "http" });
        let state = Arc::new(State { answer: Box::new(answer), requests: Mutex::default(), stopped: Gate::default() });
        let (shared, tls) = (state.clone(), tls.map(Arc::new));
        thread::spawn(move || {
            for stream in listener.incoming().flatten().take_while(|_| !shared.stopped.is_open()) {
                let (state, tls) = (shared.clone(), tls.clone());
                // A client that hangs up is the test's to judge.
                thread::spawn(move || match tls {
                    Some(tls) => state.serve(StreamOwned::new(ServerConnection::new(tls).unwrap(), stream)).ok(),
                    None => state.serve(stream).ok(),
                });
            }
        });
        Self { url, address, state }
    }

    pub fn requests(&self) -> Vec<Request> {
        self.state.requests.lock().unwrap().clone()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.state.stopped.open();
        // This wakes the listener.
        TcpStream::connect(self.address).ok();
    }
}

impl State {
    fn serve(&self, mut stream: impl Read + Write) -> io::Result<()> {
        let request = self.read(&mut stream)?;
        // As a proxy, it is its own destination.
        if request.method == "CONNECT" {
            stream.write_all(b"HTTP/1.1 200 Connected\r\n\r\n")?;
            return self.serve(stream);
        }
        let Answer { status, mut headers, body, fault } = (self.answer)(&request);
        headers.entry("content-length").or_insert(body.len().to_string());
        let headers = String::from_iter(headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")));
        stream.write_all(format!("HTTP/1.1 {status} Status\r\nconnection: close\r\n{headers}\r\n").as_bytes())?;
        if request.method != "HEAD" {
            let (before, after) = body.split_at(fault.as_ref().map_or(body.len(), |fault| fault.0.min(body.len())));
            stream.write_all(before)?;
            if let Some((_, Some(gate))) = fault {
                while !gate.is_open() && !self.stopped.is_open() {
                    thread::sleep(Duration::from_millis(5));
                }
                stream.write_all(after)?;
            }
        }
        stream.flush()
    }

    fn read(&self, stream: impl Read) -> io::Result<Request> {
        let mut stream = BufReader::new(stream);
        let mut lines = stream.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty());
        let first = lines.next().ok_or(io::ErrorKind::UnexpectedEof)?;
        let [method, target, _] = Vec::from_iter(first.split(' '))[..] else { panic!("not a request: {first}") };
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let header = |line: String| line.split_once(": ").map(|(name, value)| (name.to_lowercase(), value.into()));
        let headers: BTreeMap<String, String> = lines.filter_map(header).collect();
        let mut body = vec![0; headers.get("content-length").map_or(0, |length| length.parse().unwrap())];
        stream.read_exact(&mut body)?;

        let mut requests = self.requests.lock().unwrap();
        let repeat = requests.iter().filter(|earlier| earlier.method == method && earlier.path == path).count();
        let request = Request { method: method.into(), path: path.into(), query: query.into(), headers, body, repeat };
        requests.push(request.clone());
        Ok(request)
    }
}
