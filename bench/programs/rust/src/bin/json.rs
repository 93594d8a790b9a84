//! Parses and prints a document with serde_json.
#![no_main]

use serde_json::{Value, json};

#[unsafe(no_mangle)]
extern "C" fn _start() {
    let mut below = workload::random();
    let records = (0..5000).map(|id| {
        let text: String = (0..below(120)).map(|_| char::from(b' ' + below(90) as u8)).collect();
        let readings: Vec<f64> = (0..below(8)).map(|_| f64::from(below(99_999)) / 64.0).collect();
        json!({ "id": id, "text": text, "readings": readings, "seen": below(2) == 0 })
    });
    let mut text = Value::from_iter(records).to_string().into_bytes();
    workload::measure(|| {
        for _ in 0..30 {
            let document: Value = serde_json::from_slice(&text).unwrap();
            text = serde_json::to_vec(&document).unwrap();
        }
        text
    });
}
