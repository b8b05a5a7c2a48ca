//! The forms in which people write a field's value.

use clap::ValueEnum;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};
use serde_json::{Value, json};

use super::names::{Field, FieldType};
use super::steering::control_mode;
use crate::base::files;
use crate::{BoundingBox, Error, ImageFormat, Result, Switch};

/// Puts a value in the form that its field takes: a list for one item, an object for a path, a boolean for 0 or 1.
pub(super) fn normalised(field: &Field, value: Value) -> Value {
    let adapter = |value| if let Value::String(path) = value { json!({"path": path}) } else { value };
    match (field.name, value) {
        (_, Value::Null) => Value::Null,
        ("lora", one) => adapter(one),
        ("loras", Value::Array(all)) => all.into_iter().map(adapter).collect(),
        ("loras", one) => json!([adapter(one)]),
        (_, Value::String(text)) if field.kind == FieldType::Numbers => {
            text.split(',').map(|item| from_text(FieldType::Float, item.trim())).collect()
        }
        (_, one) if matches!(field.kind, FieldType::Nested | FieldType::Numbers) && !one.is_array() => json!([one]),
        (_, value @ (Value::Number(_) | Value::String(_))) if field.kind == FieldType::Switch => {
            match value.as_str().map_or_else(|| value.to_string(), str::to_owned).parse() {
                Ok(switch @ (Switch::On | Switch::Off)) => (switch == Switch::On).into(),
                _ => value,
            }
        }
        // pandas writes a column of whole numbers as `7.0` if any is missing.
        (_, Value::Number(number)) if field.kind == FieldType::Integer && number.is_f64() => {
            let whole = number.as_f64().filter(|x| x.fract() == 0.0 && (0.0..9e15).contains(x));
            whole.map_or(number.into(), |whole| (whole as u64).into())
        }
        (_, value) => value,
    }
}

/// Parses the text of a form or a spreadsheet. Text that is not of the field's type stays text, and is refused later.
pub fn from_text(kind: FieldType, text: &str) -> Value {
    let is_json = kind != FieldType::Text
        && (!matches!(kind, FieldType::Nested | FieldType::Numbers) || text.trim_start().starts_with(['[', '{']));
    let parsed = (is_json && files::check_json_size(text.as_bytes()).is_ok()).then(|| serde_json::from_str(text).ok());
    parsed.flatten().unwrap_or_else(|| text.into())
}

pub fn image_format(name: &str) -> Result<ImageFormat> {
    match &*name.to_ascii_lowercase() {
        "png" => Ok(ImageFormat::Png),
        "jpeg" | "jpg" => Ok(ImageFormat::Jpeg),
        "webp" => Ok(ImageFormat::WebP),
        _ => Err(Error::request(format_args!("the format {name:?} is not supported. Use png, jpeg or webp"))),
    }
}

fn named<T: ValueEnum, E: serde::de::Error>(name: &str) -> Result<T, E> {
    T::from_str(&name.replace('_', "-"), true).map_err(|_| {
        let known = T::value_variants().iter().flat_map(T::to_possible_value).map(|value| value.get_name().to_owned());
        E::custom(format_args!("{name:?} is not one of {}", Vec::from_iter(known).join(", ")))
    })
}

pub(super) fn by_name<'de, D: Deserializer<'de>, T: ValueEnum>(from: D) -> Result<Option<T>, D::Error> {
    Option::<String>::deserialize(from)?.map(|name| named(&name)).transpose()
}

pub(super) fn each_by_name<'de, D: Deserializer<'de>, T: ValueEnum>(from: D) -> Result<Vec<T>, D::Error> {
    Vec::<String>::deserialize(from)?.iter().map(|name| named(name)).collect()
}

/// Reads boxes, each as its flag's text or as an object with the keys that it has in a prompt.
pub(super) fn boxes<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Vec<BoundingBox>>, D::Error> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Object {
        bbox: [u32; 4],
        desc: String,
    }
    let form = r#"expected {"bbox": [TOP, LEFT, BOTTOM, RIGHT], "desc": TEXT}, in whole numbers from 0 to 1000"#;
    let one = |value: Value| match value {
        Value::String(text) => text.parse().map_err(D::Error::custom),
        value => {
            Object::deserialize(value).map(|it| BoundingBox::new(it.bbox, it.desc)).map_err(|_| D::Error::custom(form))
        }
    };
    Vec::<Value>::deserialize(from)?.into_iter().map(one).collect::<Result<_, _>>().map(Some)
}

pub(super) fn modes<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<usize>, D::Error> {
    let mode = |value: &Value| control_mode(&value.as_str().map_or_else(|| value.to_string(), str::to_owned));
    Vec::<Value>::deserialize(from)?.iter().map(|value| mode(value).map_err(D::Error::custom)).collect()
}
