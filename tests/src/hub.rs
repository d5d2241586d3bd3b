//! A hub on the loopback interface, with one repository and a choice of faults.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use ring::digest::{Algorithm, SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};

pub const REPOSITORY: &str = "owner/model";
pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
pub const EXPIRED: &str = "User Access Token \"laptop\" is expired";

#[derive(Default)]
pub struct State {
    pub files: BTreeMap<String, Arc<Vec<u8>>>,
    pub ignores_ranges: bool,
    /// Answers 400 to a request for a file that has no range, an open one, or one of more bytes than this.
    pub largest_range: Option<u64>,
    /// Sends no more of a range than this, and says so.
    pub shortens_ranges_to: Option<usize>,
    /// Gives `*` for a file's size in the answer to a range.
    pub hides_sizes: bool,
    /// Gives no ETag, as some mirrors do.
    pub hides_checksums: bool,
    /// Names small files as a Git repository of SHA-256 objects does.
    pub is_git_sha256: bool,
    /// Answers 401 to a request without this token.
    pub token: Option<String>,
    /// With `token`, lists its files to anyone.
    pub is_gated: bool,
    /// Answers 401 and [`EXPIRED`] to a request with this token.
    pub expired_token: Option<String>,
    /// Sends requests for files to this URL, followed by `/files/` and the name.
    pub redirect: Option<String>,
    /// Hangs up on reaching this offset of a file.
    pub cut_at: Option<usize>,
    /// Hangs up after this many bytes of any file's body.
    pub cut_after: Option<usize>,
    /// What the next requests get instead of their answers: a status with any headers, `""` for a connection that is
    /// dropped, or `None` for the usual answer.
    pub faults: VecDeque<Option<String>>,
    /// So many more bodies of files come with a wrong last byte.
    pub corrupt_bodies: usize,
    /// Between the pieces of a body.
    pub pause: Duration,
    /// What `main` means, where that is not [`COMMIT`].
    later_commit: Option<&'static str>,
    /// Each file's, once it has been asked for.
    etags: BTreeMap<String, String>,
    pub requests: Vec<Request>,
    /// Bytes of bodies that the sockets took.
    pub sent_bytes: u64,
}

#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    pub path: String,
    pub range: Option<String>,
    pub authorization: Option<String>,
}

pub struct Hub {
    pub url: String,
    state: Arc<Mutex<State>>,
}

impl Hub {
    pub fn new(files: impl IntoIterator<Item = (impl Into<String>, Vec<u8>)>) -> Self {
        let files = files.into_iter().map(|(name, bytes)| (name.into(), Arc::new(bytes))).collect();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let state = Arc::new(Mutex::new(State { files, ..State::default() }));
        let shared = state.clone();
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let state = shared.clone();
                // A client that hangs up is not the server's failure.
                std::thread::spawn(move || answer(stream, &state).ok());
            }
        });
        Self { url, state }
    }

    /// Serves every file of a fixture's folder.
    pub fn of_fixture(name: &str) -> Self {
        let entries = crate::fixtures().join(name).read_dir().unwrap().map(Result::unwrap);
        Self::new(entries.map(|entry| (entry.file_name().into_string().unwrap(), std::fs::read(entry.path()).unwrap())))
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn file_url(&self, name: &str) -> String {
        format!("{}/files/{name}", self.url)
    }
}

fn answer(mut stream: TcpStream, shared: &Mutex<State>) -> io::Result<()> {
    let lines: Vec<String> =
        BufReader::new(&stream).lines().map_while(Result::ok).take_while(|l| !l.is_empty()).collect();
    let header = |name: &str| {
        let (_, value) =
            lines.iter().filter_map(|l| l.split_once(": ")).find(|(key, _)| key.eq_ignore_ascii_case(name))?;
        Some(value.to_owned())
    };
    let mut words = lines.first().into_iter().flat_map(|line| line.split(' ')).map(String::from);
    let (method, path) = (words.next().unwrap_or_default(), words.next().unwrap_or_default().replace("%20", " "));
    let request = Request { method, path, range: header("range"), authorization: header("authorization") };
    // It is its own proxy too: the request that comes through the tunnel is answered here.
    if request.method == "CONNECT" {
        shared.lock().unwrap().requests.push(request);
        stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
        return answer(stream, shared);
    }
    let (head, body, span, limit, pause) = {
        let mut state = shared.lock().unwrap();
        state.requests.push(request.clone());
        let (head, body, span) = match state.faults.pop_front().flatten() {
            Some(head) if head.is_empty() => return Ok(()),
            Some(head) => (head, Arc::default(), 0..0),
            None => state.reply(&request),
        };
        let cuts = [state.cut_at, state.cut_after.map(|bytes| span.start + bytes)].into_iter().flatten();
        let limit = cuts.filter(|_| !request.path.starts_with("/api/")).fold(span.end, usize::min);
        (head, body, span, limit, state.pause)
    };
    write!(stream, "HTTP/1.1 {head}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n", span.len())?;
    for piece in body[span.start..limit.max(span.start)].chunks(1 << 16).filter(|_| request.method == "GET") {
        shared.lock().unwrap().sent_bytes += piece.len() as u64;
        stream.write_all(piece)?;
        std::thread::sleep(pause);
    }
    Ok(())
}

/// The hub's name for a file's content: SHA-256 for weights, and Git's own hash for the rest.
pub fn etag(name: &str, bytes: &[u8]) -> String {
    etag_by(&SHA1_FOR_LEGACY_USE_ONLY, name, bytes)
}

fn etag_by(git_hash: &'static Algorithm, name: &str, bytes: &[u8]) -> String {
    let hash = match name.ends_with(".gguf") || name.ends_with(".safetensors") {
        true => digest(&SHA256, bytes),
        false => digest(git_hash, &[format!("blob {}\0", bytes.len()).as_bytes(), bytes].concat()),
    };
    hash.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

impl Request {
    /// The first byte that it asks for, and the last unless the range is open.
    fn span(&self) -> Option<(usize, Option<usize>)> {
        let (start, last) = self.range.as_ref()?.strip_prefix("bytes=")?.split_once('-')?;
        Some((start.parse().unwrap(), last.parse().ok()))
    }

    fn bears(&self, token: &str) -> bool {
        self.authorization == Some(format!("Bearer {token}"))
    }
}

impl State {
    /// Moves `main` to a commit in which one file is new or changed.
    pub fn push(&mut self, commit: &'static str, name: &str, bytes: Vec<u8>) {
        self.later_commit = Some(commit);
        self.files.insert(name.into(), Arc::new(bytes));
        self.etags.remove(name);
    }

    /// The status with any headers, a body, and the part of it to send.
    fn reply(&mut self, request: &Request) -> (String, Arc<Vec<u8>>, std::ops::Range<usize>) {
        let bare = |head: &str| (head.to_owned(), Arc::default(), 0..0);
        let commit = self.later_commit.unwrap_or(COMMIT);
        if self.expired_token.as_ref().is_some_and(|token| request.bears(token)) {
            return bare(&format!("401 Unauthorized\r\nX-Error-Message: {EXPIRED}"));
        }
        let is_public = self.is_gated && request.path.starts_with("/api/");
        if !is_public && self.token.as_ref().is_some_and(|token| !request.bears(token)) {
            return bare("401 Unauthorized");
        }
        if request.path == format!("/api/models/{REPOSITORY}/revision/main") {
            let siblings: Vec<_> = self.files.keys().map(|name| serde_json::json!({ "rfilename": name })).collect();
            let body = serde_json::json!({ "sha": commit, "siblings": siblings }).to_string().into_bytes();
            let span = 0..body.len();
            return ("200 OK".into(), Arc::new(body), span);
        }
        let resolved = request.path.strip_prefix(&format!("/{REPOSITORY}/resolve/{commit}/"));
        let name = resolved.or(request.path.strip_prefix("/files/"));
        let Some((name, file)) = name.and_then(|name| self.files.get_key_value(name)) else {
            return bare("404 Not Found");
        };
        let git_hash = if self.is_git_sha256 { &SHA256 } else { &SHA1_FOR_LEGACY_USE_ONLY };
        let etag = self.etags.entry(name.clone()).or_insert_with(|| etag_by(git_hash, name, file));
        let etag = if self.hides_checksums { "" } else { etag };
        let etag = format!("\"{etag}\"\r\nX-Repo-Commit: {commit}");
        if let (Some(target), Some(_)) = (&self.redirect, resolved) {
            return bare(&format!("302 Found\r\nX-Linked-ETag: {etag}\r\nLocation: {target}/files/{name}"));
        }
        let mut file = file.clone();
        if request.method == "GET" && self.corrupt_bodies > 0 {
            self.corrupt_bodies -= 1;
            *Arc::make_mut(&mut file).last_mut().unwrap() ^= 1;
        }
        if let Some(largest) = self.largest_range.filter(|_| request.method == "GET")
            && !matches!(request.span(), Some((start, Some(last))) if ((last - start) as u64) < largest)
        {
            return bare("400 Bad Request");
        }
        let Some((start, last)) = request.span().filter(|_| !self.ignores_ranges) else {
            return (format!("200 OK\r\nETag: {etag}"), file.clone(), 0..file.len());
        };
        let ends = [last.map(|last| last + 1), self.shortens_ranges_to.map(|bytes| start + bytes)];
        let end = ends.into_iter().flatten().fold(file.len(), usize::min);
        if start >= file.len() {
            return bare(&format!("416 Range Not Satisfiable\r\nContent-Range: bytes */{}", file.len()));
        }
        let size = if self.hides_sizes { "*".into() } else { file.len().to_string() };
        let head = format!("206 Partial Content\r\nContent-Range: bytes {start}-{}/{size}", end - 1);
        (head, file.clone(), start..end)
    }
}
