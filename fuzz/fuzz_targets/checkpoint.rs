//! The checkpoint reader. The input replaces the fixture's records or its manifest, and the sums are then made right, as
//! someone would who knows the format. Verifying and extracting must agree, and write nothing beside the target.
#![no_main]

use std::fs;
use std::path::Path;

use ifs_daemon::checkpoint::{extract, verify};
use serde_json::Value;

const FIXTURE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../ifs-daemon/tests/fixtures/checkpoint-v3");

fn forge(dir: &Path, input: &[u8]) {
    fs::create_dir(dir).unwrap();
    for file in fs::read_dir(FIXTURE).unwrap().map(Result::unwrap) {
        fs::write(dir.join(file.file_name()), fs::read(file.path()).unwrap()).unwrap();
    }
    let path = dir.join("manifest.json");
    let mut manifest: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    if input.starts_with(b"ifs records") {
        let records = &mut manifest["checkpoint"]["records"][0];
        fs::write(dir.join(records["name"].as_str().unwrap()), input).unwrap();
        records["bytes"] = input.len().into();
        records["blake3"] = blake3::hash(input).to_string().into();
    } else if let Ok(object @ Value::Object(_)) = serde_json::from_slice(input) {
        manifest = object;
    } else {
        return fs::write(path, input).unwrap();
    }
    manifest["blake3"] = blake3::hash(manifest["checkpoint"].to_string().as_bytes()).to_string().into();
    fs::write(path, manifest.to_string()).unwrap();
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let site = tempfile::tempdir().unwrap();
    let (saved, target) = (site.path().join("saved"), site.path().join("target"));
    forge(&saved, input);
    let (verified, extracted) = (verify(&saved, None), extract(&saved, None, &target));
    assert!(verified.is_err() || extracted.is_ok(), "{extracted:?}");
    assert!(fs::read_dir(&site).unwrap().all(|entry| [&saved, &target].contains(&&entry.unwrap().path())));
});
