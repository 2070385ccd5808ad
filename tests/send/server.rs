//! An HTTP server on loopback that keeps each request, and answers as it is told.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use serde_json::Value;

use crate::KEY;

/// In place of an answer: the server keeps the connection, and says nothing.
pub const SILENCE: &str = "";

#[derive(Clone)]
pub struct Request {
    pub head: String,
    pub body: Vec<u8>,
}

pub struct Server {
    pub url: String,
    requests: Arc<Mutex<Vec<Request>>>,
}

impl Server {
    /// An answer is a status, headers and, after a `|`, a body. Once they run out, it accepts.
    pub fn answering(answers: &[&str]) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let requests = Arc::<Mutex<Vec<_>>>::default();
        let (kept, answers) =
            (requests.clone(), Vec::from_iter(answers.iter().map(|it| it.to_string())));
        std::thread::spawn(move || {
            let mut waiting = Vec::new();
            for (index, mut stream) in listener.incoming().flatten().enumerate() {
                let request = Request::read(&stream);
                kept.lock().unwrap().push(request);
                let answer = answers.get(index).map_or("200", String::as_str);
                if answer == SILENCE {
                    waiting.push(stream);
                    continue;
                }
                let (head, body) = answer.split_once('|').unwrap_or((answer, ""));
                let (head, length) = (head.replace('\n', "\r\n"), body.len());
                write!(stream, "HTTP/1.1 {head}\r\nContent-Length: {length}\r\n\r\n{body}").ok();
            }
        });
        Self { url, requests }
    }

    pub fn accepting() -> Self {
        Self::answering(&[])
    }

    pub fn dsn(&self) -> String {
        format!("{}/7", self.url.replace("://", &format!("://{KEY}@")))
    }

    pub fn requests(&self) -> Vec<Request> {
        self.requests.lock().unwrap().clone()
    }

    pub fn events(&self) -> Vec<Value> {
        self.requests().iter().map(|it| serde_json::from_slice(it.event()).unwrap()).collect()
    }
}

impl Request {
    fn read(stream: &TcpStream) -> Self {
        let (mut reader, mut head) = (BufReader::new(stream), String::new());
        while reader.read_line(&mut head).unwrap() > 2 {}
        let length = head.lines().find_map(|line| line.strip_prefix("Content-Length: "));
        let mut body = vec![0; length.map_or(0, |length| length.parse().unwrap())];
        reader.read_exact(&mut body).unwrap();
        Self { head, body }
    }

    /// An envelope's lines: its header, the event's header, the event, an attachment's header, the rest.
    pub fn parts(&self) -> Vec<&[u8]> {
        self.body.splitn(5, |&byte| byte == b'\n').collect()
    }

    pub fn event(&self) -> &[u8] {
        self.parts()[2]
    }
}
