//! Finds the comments and function ends that Cranelift's reader does not locate.

/// Cranelift's reader allocates every entity below the highest number that it meets.
const MAX_ENTITY_NUMBER: u64 = 10_000_000;

/// One comment, with its `;`.
pub(super) struct Comment<'a> {
    pub line: usize,
    pub offset: usize,
    pub text: &'a str,
    /// Whether only white space precedes it on its line.
    pub alone: bool,
}

/// A comment of the form `; KEY: BODY` or `; KEY(FUNCTION): BODY`.
pub(super) struct Directive<'a> {
    pub key: &'a str,
    pub function: Option<&'a str>,
    pub body: &'a str,
}

const KEYS: &[&str] = &[
    "memory",
    "read-only",
    "data",
    "setup",
    "call",
    "bench",
    "want",
    "set",
    "passes",
    "disable",
    "callees",
    "fact",
    "expect",
];

impl<'a> Comment<'a> {
    /// Cranelift's own commands, with the key `run`, may follow code and have several `;`.
    pub fn directive(&self) -> Option<Directive<'a>> {
        let bare = self.text.trim_start_matches([';', ' ', '\t']).trim_end();
        if matches!(bare.split(':').next(), Some("run" | "print")) {
            return Some(Directive { key: "run", function: None, body: bare });
        }
        let rest = self.text[1..].trim();
        let (key, rest) = rest.split_at(rest.find([':', '('])?);
        let (function, body) = match rest.strip_prefix('(') {
            Some(rest) if matches!(key, "fact" | "expect") => {
                rest.split_once("):").map(|(name, body)| (Some(name.trim()), body))?
            }
            _ => (None, rest.strip_prefix(':')?),
        };
        (self.alone && KEYS.contains(&key)).then_some(Directive {
            key,
            function,
            body: body.trim(),
        })
    }
}

#[derive(Default)]
pub(super) struct Scan<'a> {
    pub comments: Vec<Comment<'a>>,
    /// The offset of each line.
    pub lines: Vec<usize>,
    /// The offset after each closing brace.
    pub function_ends: Vec<usize>,
    /// The first entity whose number is past the limit, with its line.
    pub oversized: Option<(usize, String)>,
}

pub(super) fn scan(text: &str) -> Scan<'_> {
    let mut scan = Scan::default();
    let mut start = 0;
    for (index, line) in text.split('\n').enumerate() {
        scan.lines.push(start);
        let (mut quoted, mut code) = (false, line);
        for (at, byte) in line.bytes().enumerate() {
            match byte {
                b'"' => quoted = !quoted,
                b'}' if !quoted => scan.function_ends.push(start + at + 1),
                b';' if !quoted => {
                    code = &line[..at];
                    let (text, alone) = (&line[at..], code.trim().is_empty());
                    scan.comments.push(Comment {
                        line: index + 1,
                        offset: start + at,
                        text,
                        alone,
                    });
                    break;
                }
                _ => {}
            }
        }
        if scan.oversized.is_none() {
            let mut words = code.split(|c: char| !c.is_ascii_alphanumeric() && !"%_\"".contains(c));
            scan.oversized = words.find(|word| is_oversized(word)).map(|word| {
                (index + 1, format!("`{word}` is past the limit of {MAX_ENTITY_NUMBER}"))
            });
        }
        start += line.len() + 1;
    }
    scan
}

fn is_oversized(word: &str) -> bool {
    word.len() > 8
        && ["v", "ss", "dss", "dt", "gv", "sig", "fn", "const", "region"].iter().any(|prefix| {
            let number = word.strip_prefix(prefix).and_then(|digits| digits.parse::<u64>().ok());
            number.is_some_and(|number| number > MAX_ENTITY_NUMBER)
        })
}
