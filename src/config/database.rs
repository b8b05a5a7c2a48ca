//! mold's `mold.db`, the SQLite file where `mold config set` stores most settings.

use std::collections::HashMap;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::str::FromStr;

use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use rusqlite::{Connection, OpenFlags, Row};

use super::file::{ConfigFile, canonical};
use crate::{Error, Result};

const DEFAULT_PROFILE: &str = "default";

/// Replaces each setting of `config` that the database has too.
pub fn overlay(path: &Path, profile: Option<&str>, config: &mut ConfigFile) -> Result<()> {
    let read = |config: &mut ConfigFile| {
        let database = open(path)?;
        let active = settings(&database, DEFAULT_PROFILE)?.remove("profile.active").filter(|name| !name.is_empty());
        let profile = profile.or(active.as_deref()).unwrap_or(DEFAULT_PROFILE);
        overlay_settings(&settings(&database, profile)?, config);
        each_row(&database, "model_prefs", profile, |row| overlay_model(row, config))
    };
    read(config).map_err(|error| Error::file(path, format_args!("cannot be read: {error}")).and("Repair it with mold"))
}

/// Opens the file without adding any beside it. Unless mold has a write-ahead log there, SQLite must be told so.
fn open(path: &Path) -> rusqlite::Result<Connection> {
    let mut log = path.as_os_str().to_owned();
    log.push("-wal");
    let name = percent_encode(path.as_os_str().as_bytes(), NON_ALPHANUMERIC);
    let address = format!("file:{name}?immutable={}", !Path::new(&log).exists());
    Connection::open_with_flags(address, OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_URI)
}

/// Visits a profile's rows. An older database may lack the table, or have no profiles.
fn each_row(
    database: &Connection,
    table: &str,
    profile: &str,
    mut visit: impl FnMut(&Row) -> rusqlite::Result<()>,
) -> rusqlite::Result<()> {
    let sql = "SELECT count(*) FROM sqlite_schema WHERE type = 'table' AND name = ?1";
    if !database.query_row(sql, [table], |row| row.get(0))? {
        return Ok(());
    }
    let mut statement = database.prepare(&format!("SELECT * FROM {table}"))?;
    let mut rows = statement.query([])?;
    while let Some(row) = rows.next()? {
        if row.get::<_, String>("profile").as_deref().unwrap_or(DEFAULT_PROFILE) == profile {
            visit(row)?;
        }
    }
    Ok(())
}

fn settings(database: &Connection, profile: &str) -> rusqlite::Result<HashMap<String, String>> {
    let mut all = HashMap::new();
    each_row(database, "settings", profile, |row| {
        all.insert(row.get("key")?, row.get("value")?);
        Ok(())
    })?;
    Ok(all)
}

fn overlay_settings(settings: &HashMap<String, String>, config: &mut ConfigFile) {
    fn set<T: FromStr>(own: &mut Option<T>, stored: Option<&String>) {
        *own = stored.and_then(|text| text.parse().ok()).or(own.take());
    }
    let switch = |key| settings.get(key).map(|text: &String| ["1", "true", "yes"].contains(&text.as_str()));
    set(&mut config.default_width, settings.get("generate.default_width"));
    set(&mut config.default_height, settings.get("generate.default_height"));
    set(&mut config.default_steps, settings.get("generate.default_steps"));
    set(&mut config.default_negative_prompt, settings.get("generate.default_negative_prompt"));
    set(&mut config.t5_variant, settings.get("generate.t5_variant"));
    set(&mut config.qwen3_variant, settings.get("generate.qwen3_variant"));
    set(&mut config.expand.backend, settings.get("expand.backend"));
    set(&mut config.expand.api_model, settings.get("expand.api_model"));
    config.expand.enabled = switch("expand.enabled").unwrap_or(config.expand.enabled);
    // Either place may keep the prompt out of files.
    if switch("generate.embed_metadata") == Some(false) {
        config.embed_metadata = Some(false);
    }
}

fn overlay_model(row: &Row, config: &mut ConfigFile) -> rusqlite::Result<()> {
    let entry = config.models.entry(canonical(&row.get::<_, String>("model")?)).or_default();
    entry.default_width = row.get::<_, Option<_>>("width")?.or(entry.default_width);
    entry.default_height = row.get::<_, Option<_>>("height")?.or(entry.default_height);
    entry.default_steps = row.get::<_, Option<_>>("steps")?.or(entry.default_steps);
    entry.default_guidance = row.get::<_, Option<_>>("guidance")?.or(entry.default_guidance);
    entry.negative_prompt = row.get::<_, Option<_>>("last_negative")?.or(entry.negative_prompt.take());
    entry.lora = row.get::<_, Option<_>>("lora_path")?.or(entry.lora.take());
    entry.lora_scale = row.get::<_, Option<_>>("lora_scale")?.or(entry.lora_scale);
    Ok(())
}
