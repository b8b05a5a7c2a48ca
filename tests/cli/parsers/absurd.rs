//! Files that claim absurd counts, sizes or nesting are refused with a second of CPU time and 1 GB of memory.

use serde_json::{Map, json};

use crate::batch::batch;
use crate::support::Run;

const LIMITS: &str = "ulimit -t 1; ulimit -d 976562";

fn assert_refused(flag: &'static str, bytes: Vec<u8>, cause: &str) {
    Run::demo("a ring").after(LIMITS).file(flag, "absurd", bytes).assert_refused(&["absurd", cause]);
}

fn safetensors(header: &str) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat()
}

#[test]
fn a_gguf_header_is_refused() {
    let (long, short) = (|n: u64| n.to_le_bytes().to_vec(), |n: u32| n.to_le_bytes().to_vec());
    let start = |tensors, keys| [b"GGUF".to_vec(), short(3), long(tensors), long(keys), long(1), b"k".into()].concat();
    let array = |kind, count| [short(kind), long(count)].concat();
    for (parts, cause) in [
        (vec![start(u64::MAX, 0)], "tensors"),
        (vec![start(0, 1 << 40)], "keys"),
        (vec![start(0, 1), short(8), long(1 << 60)], "limit"),
        (vec![start(0, 1), short(9), array(8, u64::MAX)], "limit"),
        (vec![start(0, 1), short(9), array(0, 20_000_000), vec![0; 20_000_000]], "limit"),
        (vec![start(0, 1), short(9), array(9, 1).repeat(100_000)], "deep"),
        (vec![start(1, 0), short(u32::MAX)], "dimensions"),
        (vec![start(1, 0), short(2), long(1 << 40), long(1 << 40), short(0), long(0)], "damaged"),
    ] {
        assert_refused("--transformer", parts.concat(), cause);
    }
}

#[test]
fn a_safetensors_header_is_refused() {
    let empty =
        |name: &str, shape: &str| format!(r#""{name}":{{"dtype":"F32","shape":[{shape}],"data_offsets":[0,0]}}"#);
    let many = Vec::from_iter((0..70_000).map(|index| empty(&index.to_string(), "0")));
    for (entries, cause) in [
        (empty("a", &format!("{}0", "1,".repeat(30_000_000))), "limit"),
        (empty("a", "0,1,1,1,1,1,1,1,1"), "dimensions"),
        (empty("a", "4294967296,4294967296,4294967296"), "damaged"),
        (empty(&"a".repeat(1_000_000), "0"), "name"),
        (empty("a", &"[".repeat(100_000)), "damaged"),
        (many.join(","), "tensors"),
    ] {
        assert_refused("--vae", safetensors(&format!("{{{entries}}}")), cause);
    }
    assert_refused("--vae", [&u64::from(u32::MAX).to_le_bytes()[..], b"{"].concat(), "limit");
}

#[test]
fn an_adapters_configuration_is_refused() {
    let patterns = |all: Vec<String>| json!({"alpha_pattern": Map::from_iter(all.into_iter().map(|p| (p, json!(1))))});
    for (config, cause) in [
        (patterns(Vec::from_iter((0..100_000).map(|index| format!("{index}+")))).to_string(), "limit"),
        (patterns(vec![r"(\w{1000}){1000}".into()]).to_string(), "alpha_pattern"),
        (format!("[{}]", "0,".repeat(10_000_000)), "limit"),
        ("[".repeat(100_000), "JSON"),
    ] {
        let header = json!({"__metadata__": {"lora_adapter_metadata": config}});
        assert_refused("--lora", safetensors(&header.to_string()), cause);
    }
}

#[test]
fn a_job_file_is_refused() {
    for (jobs, cause) in [
        ("a\n".repeat(20_000_000), "limit"),
        (format!(r#"{{"prompt": "a", "edit_images": [{}""]}}"#, r#""","#.repeat(10_000_000)), "limit"),
        (format!(r#"{{"prompt": "a", "other": {}"#, "[".repeat(1_000_000)), "JSON"),
        (r#"{"prompt": "a", "batch_size": 4000000000}"#.into(), "batch_size"),
    ] {
        batch("absurd", jobs).after(LIMITS).assert_refused(&["absurd", cause]);
    }
}
