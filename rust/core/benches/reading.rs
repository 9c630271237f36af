//! Time and peak memory to read a body, and one ten times its size, in shapes that might go wrong.
//! It fails if either grows out of proportion. Linux only: the peak is the kernel's figure.

use std::hint::black_box;
use std::process::{Command, ExitCode};
use std::time::Instant;

use kvgate_core::{Route, read_request};

/// Large enough that the memory taken is many pages.
const USUAL: usize = 100_000;
/// The most that a byte of the large body may cost over a byte of the usual one.
const SLACK: f64 = 2.5;
/// Peaks below this are the allocator's noise.
const NOISE: f64 = 256e3;

/// A name, a route, and a body in which each `<...>` is repeated to fill it.
const SHAPES: [(&str, Route, &str); 14] = [
    ("prose", Route::Completions, r#"{"prompt":"<The report was read in winter. >"}"#),
    ("chat", Route::Chat, r#"{"messages":[<{"role":"user","content":"Was it read in winter?"},>{}]}"#),
    ("tiny messages", Route::Chat, r#"{"messages":[<{},>{}]}"#),
    ("numbers as messages", Route::Chat, r#"{"messages":[<0,>0]}"#),
    ("tiny images", Route::Chat, r#"{"messages":[{"content":[<"a",{"file":0},>""]}]}"#),
    ("tools, system, prompts", Route::Chat, r#"{"tools":[<{"a":1},>0],"system":"<a >","prompt":[<"",>""]}"#),
    ("tiny prompts", Route::Embeddings, r#"{"input":[<"a",            >""]}"#),
    (
        "long query, documents",
        Route::Rerank,
        r#"{"query":"<a >","documents":[<"a short document, which is one of a great many in the request",>""]}"#,
    ),
    ("escapes", Route::Completions, r#"{"prompt":"<\n\u4e16\ud83d\ude00\\>"}"#),
    ("lone surrogates", Route::Completions, r#"{"prompt":"<abcdef>","user":"<\ud83d>"}"#),
    ("token ids", Route::Completions, r#"{"prompt":[<7,>7]}"#),
    ("deep nesting", Route::Chat, r#"{"tools":[<DEEP,>0]}"#),
    ("repeated keys", Route::Chat, r#"{<"system":"a","messages":["b"],>"n":1}"#),
    ("unknown keys", Route::Chat, r#"{<"a":1.5,>"n":1}"#),
];

fn body(pattern: &str, bytes: usize) -> String {
    let pattern = pattern.replace("DEEP", &("[".repeat(120) + &"]".repeat(120)));
    let each = bytes / pattern.matches('<').count();
    let mut body = String::with_capacity(bytes + pattern.len());
    for (at, part) in pattern.split(['<', '>']).enumerate() {
        body.extend(std::iter::repeat_n(part, if at % 2 == 1 { each / part.len() } else { 1 }));
    }
    body
}

fn status_bytes(name: &str) -> f64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(name)).unwrap();
    1024.0 * line.trim_end_matches("kB").trim().parse::<f64>().unwrap()
}

/// Runs in a process of its own, in which no earlier body has left memory to reuse.
fn measure(shape: usize, bytes: usize) {
    let (_, route, pattern) = SHAPES[shape];
    let text = body(pattern, bytes);
    let time = |text: &str| {
        let began = Instant::now();
        black_box(read_request(route, text.as_bytes()).unwrap());
        began.elapsed().as_secs_f64()
    };
    // Pages of code count as resident too.
    time(&body(pattern, 1000));
    let before = status_bytes("VmRSS:");
    let first = time(&text);
    let peak = status_bytes("VmHWM:") - before;
    println!("{} {peak}", (0..10).map(|_| time(&text)).fold(first, f64::min));
}

fn main() -> ExitCode {
    if let [shape, bytes] = std::env::args().filter_map(|word| word.parse().ok()).collect::<Vec<_>>()[..] {
        measure(shape, bytes);
        return ExitCode::SUCCESS;
    }
    println!("{:24}{:>20}{:>20}", "", format!("{USUAL} bytes"), "ten times that");
    let mut status = ExitCode::SUCCESS;
    for (shape, (name, ..)) in SHAPES.iter().enumerate() {
        let [usual, large] = [USUAL, 10 * USUAL].map(|bytes| {
            let mut child = Command::new(std::env::current_exe().unwrap());
            let output = child.args([shape.to_string(), bytes.to_string()]).output().unwrap();
            assert!(output.status.success(), "{name}: {}", String::from_utf8_lossy(&output.stderr));
            let text = String::from_utf8(output.stdout).unwrap();
            let (seconds, peak) = text.trim().split_once(' ').unwrap();
            (seconds.parse::<f64>().unwrap(), peak.parse::<f64>().unwrap())
        });
        let cell = |(seconds, peak): (f64, f64)| format!("{:8.2} ms{:6.1} MB", seconds * 1e3, peak / 1e6);
        let fits = large.0 <= 10.0 * SLACK * usual.0 && large.1 <= 10.0 * SLACK * usual.1.max(NOISE);
        println!("{name:24}{}{}{}", cell(usual), cell(large), if fits { "" } else { "  out of proportion" });
        if !fits {
            status = ExitCode::FAILURE;
        }
    }
    status
}
