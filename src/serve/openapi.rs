//! A route with its description, and the OpenAPI document of a list of them.

use std::sync::Arc;

use axum::handler::Handler;
use axum::http::{Method, StatusCode};
use axum::routing::{MethodFilter, MethodRouter, on};
use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde_json::{Map, Value, json};

use super::Server;
use super::access::OPEN_PATH;
use super::failure::{MoldError, OpenAiError};

pub const JSON: &str = "application/json";

/// Makes a body's schema, and adds the schemas that it refers to.
pub type Describe = fn(&mut SchemaGenerator) -> Schema;

pub fn schema<T: JsonSchema>(all: &mut SchemaGenerator) -> Schema {
    all.subschema_for::<T>()
}

pub struct Route {
    pub method: Method,
    pub path: &'static str,
    pub handler: MethodRouter<Arc<Server>>,
    summary: &'static str,
    query: Option<&'static str>,
    /// The media types of the request's body and of the answer's, each with its schema.
    takes: Vec<(&'static str, Describe)>,
    gives: Vec<(&'static str, Describe)>,
    status: StatusCode,
}

impl Route {
    pub fn new<T: 'static>(
        method: Method,
        path: &'static str,
        handler: impl Handler<T, Arc<Server>>,
        summary: &'static str,
    ) -> Self {
        let handler = on(MethodFilter::try_from(method.clone()).expect("the method is a standard one"), handler);
        Self { method, path, handler, summary, query: None, takes: vec![], gives: vec![], status: StatusCode::OK }
    }

    pub fn query(self, name: &'static str) -> Self {
        Self { query: Some(name), ..self }
    }

    pub fn takes(mut self, media: &'static str, schema: Describe) -> Self {
        self.takes.push((media, schema));
        self
    }

    pub fn gives(mut self, media: &'static str, schema: Describe) -> Self {
        self.gives.push((media, schema));
        self
    }

    pub fn status(self, status: StatusCode) -> Self {
        Self { status, ..self }
    }

    fn operation(&self, all: &mut SchemaGenerator) -> Value {
        let mut content = |bodies: &[(&str, Describe)]| {
            Map::from_iter(bodies.iter().map(|(media, schema)| (media.to_string(), json!({"schema": schema(all)}))))
        };
        let error: Describe = if self.path.starts_with("/v1/") { schema::<OpenAiError> } else { schema::<MoldError> };
        let in_path = self.path.split('/').filter_map(|part| part.strip_prefix('{')?.strip_suffix('}'));
        let parameters = in_path.map(|name| (name, "path")).chain(self.query.map(|name| (name, "query"))).map(
            |(name, place)| json!({"name": name, "in": place, "required": place == "path", "schema": {"type": "string"}}),
        );
        let words = self.path.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty());
        let mut operation = json!({
            "operationId": format!("{}_{}", self.method.as_str().to_lowercase(), Vec::from_iter(words).join("_")),
            "summary": self.summary,
            "parameters": Vec::from_iter(parameters),
            "responses": {
                self.status.as_str(): {"description": "The request succeeded.", "content": content(&self.gives)},
                "default": {"description": "The request was refused, or failed.", "content": content(&[(JSON, error)])},
            },
        });
        if !self.takes.is_empty() {
            operation["requestBody"] =
                json!({"required": self.method == Method::POST, "content": content(&self.takes)});
        }
        if self.path == OPEN_PATH {
            operation["security"] = json!([]);
            operation["responses"]["503"] = json!({"description": "It is not ready.", "content": content(&self.gives)});
        }
        operation
    }
}

pub fn document(routes: &[Route]) -> Value {
    let settings = SchemaSettings::draft2020_12().with(|it| it.definitions_path = "/components/schemas".into());
    let (mut all, mut paths) = (settings.into_generator(), json!({}));
    for route in routes {
        paths[route.path][route.method.as_str().to_lowercase()] = route.operation(&mut all);
    }
    json!({
        "openapi": "3.1.0",
        "info": {"title": "fluxcore", "version": env!("CARGO_PKG_VERSION"), "description": env!("CARGO_PKG_DESCRIPTION")},
        "paths": paths,
        // The empty choice is that of a server with no key.
        "security": [{"bearer": []}, {"key": []}, {}],
        "components": {
            "schemas": all.take_definitions(true),
            "securitySchemes": {
                "bearer": {"type": "http", "scheme": "bearer"},
                "key": {"type": "apiKey", "in": "header", "name": "X-Api-Key"},
            },
        },
    })
}
