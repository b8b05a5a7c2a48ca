//! The JSON Schemas of the requests that render. They come from the table of fields that the parser itself looks in.

use std::borrow::Cow;

use clap::ValueEnum;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde_json::{Map, Value, json};

use super::compat;
use crate::engine::resolve::settings::{GUIDANCE, STEPS};
use crate::json::{self, Field, FieldType, MAX_ITEMS};
use crate::remote::Submission;
use crate::{Control, Kind, MaskMarks, Padding, Precision, Preprocess, ReferenceSize};

/// The fields that every route which renders takes.
pub struct RenderRequest;

impl JsonSchema for RenderRequest {
    fn schema_name() -> Cow<'static, str> {
        "RenderRequest".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        let served = Field::all().iter().filter(|field| !compat::is_refused(field.name));
        json_schema!({
            "type": "object",
            "description": "A field that is absent or null keeps its default. Each may also go by its `x-aliases`. Fields \
                of mold's and OpenAI's that cannot change the picture are passed over, and any other is refused.",
            "properties": Map::from_iter(served.map(|field| (field.name.into(), property(field)))),
            "examples": [{"prompt": "a red circle", "model": "demo", "seed": 7}],
        })
    }
}

fn names<T: ValueEnum>() -> Value {
    let all = T::value_variants().iter().flat_map(T::to_possible_value);
    json!({"type": "string", "enum": Vec::from_iter(all.map(|value| value.get_name().to_owned()))})
}

fn one_or_list(item: Value) -> Value {
    json!({"anyOf": [item, {"type": "array", "items": item, "maxItems": MAX_ITEMS}]})
}

fn picture() -> Value {
    json!({"type": "string", "description": "A picture's file, in base64 or as a data: URL."})
}

fn property(field: &Field) -> Value {
    let text = json!({"type": "string"});
    let lora = json!({"anyOf": [text, {
        "type": "object", "required": ["path"], "properties": {"path": text, "scale": {"type": "number"}},
    }]});
    let four = json!({"type": "array", "items": {"type": "integer", "minimum": 0}, "minItems": 4, "maxItems": 4});
    let mut schema = match (field.name, field.kind) {
        ("kind", _) => names::<Kind>(),
        ("mask_marks", _) => names::<MaskMarks>(),
        ("reference_size", _) => names::<ReferenceSize>(),
        ("precision", _) => names::<Precision>(),
        ("dev_padding", _) => names::<Padding>(),
        ("control_preprocess", _) => one_or_list(names::<Preprocess>()),
        ("control_mode", _) => one_or_list(json!({"anyOf": [{"type": "integer"}, {"enum": Control::MODES}]})),
        ("output_format", _) => {
            let known = ["png", "jpeg", "webp"].into_iter().filter(|name| json::image_format(name).is_ok());
            json!({"type": "string", "enum": Vec::from_iter(known)})
        }
        ("size", _) => json!({"type": "string", "examples": ["1024x768", "auto"]}),
        ("seed", _) => json!({"type": "integer", "minimum": -1, "description": "-1 asks for a random seed."}),
        ("steps", _) => json!({"type": "integer", "minimum": STEPS.start(), "maximum": STEPS.end()}),
        ("guidance", _) => json!({"type": "number", "minimum": GUIDANCE.start(), "maximum": GUIDANCE.end()}),
        ("source_image" | "mask_image", _) => picture(),
        ("edit_images" | "control_image" | "redux_image", _) => one_or_list(picture()),
        ("outpaint", _) => four,
        ("boxes", _) => one_or_list(json!({"anyOf": [text, {
            "type": "object", "required": ["bbox", "desc"], "properties": {"bbox": four, "desc": text},
        }]})),
        ("lora", _) => lora,
        ("loras", _) => one_or_list(lora),
        (_, FieldType::Text) => text,
        (_, FieldType::Integer) => json!({"type": "integer", "minimum": 1}),
        (_, FieldType::Float) => json!({"type": "number"}),
        (_, FieldType::Switch) => json!({"type": "boolean"}),
        (_, FieldType::Nested) => one_or_list(text),
        (_, FieldType::Numbers) => one_or_list(json!({"type": "number"})),
    };
    if !field.aliases.is_empty() {
        schema["x-aliases"] = field.aliases.into();
    }
    schema
}

/// Returns the schema of a request that has the fields of `T` as well as ours.
pub fn render_with<T: JsonSchema>(all: &mut SchemaGenerator) -> Schema {
    json_schema!({"allOf": [all.subschema_for::<RenderRequest>(), all.subschema_for::<T>()]})
}

/// Returns the schema of OpenAI's edit as JSON. `T` has OpenAI's other fields.
pub fn edit_with<T: JsonSchema>(all: &mut SchemaGenerator) -> Schema {
    let picture = json!({"anyOf": [picture(), {"type": "object", "properties": {"image_url": picture()}}]});
    with_pictures(render_with::<T>(all), picture)
}

/// Returns the schema of the same edit as a form.
pub fn form_with<T: JsonSchema>(all: &mut SchemaGenerator) -> Schema {
    with_pictures(render_with::<T>(all), json!({"type": "string", "format": "binary"}))
}

fn with_pictures(mut request: Schema, picture: Value) -> Schema {
    let several = one_or_list(picture.clone());
    request.insert("properties".into(), json!({"image": several, "images": several, "mask": picture}));
    request
}

pub fn submission(all: &mut SchemaGenerator) -> Schema {
    let fields = all.subschema_for::<RenderRequest>();
    json_schema!({"allOf": [all.subschema_for::<Submission>()], "properties": {"fields": fields}})
}
