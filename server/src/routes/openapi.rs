//! Each route is added to the router and to its OpenAPI description in one step. Bodies are described by their types.

use std::sync::Arc;

use axum::Router;
use axum::handler::Handler;
use axum::http::Method;
use axum::routing::on;
use m3_api::order::json::{Object, properties, schema_settings};
use m3_api::order::{FileOptions, SubtitleOptions, WeightOptions};
use m3_api::{Overrides, speech};
use schemars::JsonSchema;
use serde_json::{Value, json};

use super::speech::Delivery;
use crate::Shared;
use crate::calls;
use crate::catalogue::{SongPrompt, SongText, SpeechPrompt, SpeechText};
use crate::error::Problem;
use crate::job::View;
use crate::orders::{SentClip, SentCover, Sources};

#[derive(Default)]
pub struct Routes {
    pub router: Router<Arc<Shared>>,
    pub paths: Value,
}

pub struct Operation<'a>(&'a mut Value);

impl Routes {
    /// `route` is a method and a path.
    pub fn add<T: 'static>(
        &mut self,
        route: &str,
        handler: impl Handler<T, Arc<Shared>>,
        id: &str,
        summary: &str,
    ) -> Operation<'_> {
        let (method, path) = route.split_once(' ').expect("a method and a path");
        let filter = method.parse::<Method>().ok().and_then(|method| method.try_into().ok()).expect("a method");
        self.router = std::mem::take(&mut self.router).route(path, on(filter, handler));
        let parameters = [("id", json!({"type": "string"})), ("take", json!({"type": "integer", "minimum": 1}))];
        let parameters = parameters.into_iter().filter(|(name, _)| path.contains(&format!("{{{name}}}")));
        let parameters =
            parameters.map(|(name, schema)| json!({"name": name, "in": "path", "required": true, "schema": schema}));
        let operation = &mut self.paths[path][method.to_lowercase()];
        *operation = json!({"operationId": id, "summary": summary, "parameters": Vec::from_iter(parameters)});
        Operation(operation).gives_json("default", "What is wrong, and the cure.", named("Error"))
    }
}

impl Operation<'_> {
    pub fn takes(self, schema: Value) -> Self {
        self.0["requestBody"] = json!({"required": true, "content": {"application/json": {"schema": schema}}});
        self
    }

    pub fn takes_query<T: JsonSchema>(self) -> Self {
        let parameter = |(name, schema)| json!({"name": name, "in": "query", "schema": schema});
        self.0["parameters"] = properties::<T>().into_iter().map(parameter).collect();
        self
    }

    /// With a body of one of some media `types`, or with none.
    pub fn gives(self, status: &str, description: &str, types: &[&str]) -> Self {
        let content = Object::from_iter(types.iter().map(|&kind| (kind.into(), json!({}))));
        self.0["responses"][status] = json!({"description": description, "content": content});
        self
    }

    pub fn gives_json(self, status: &str, description: &str, schema: Value) -> Self {
        self.0["responses"][status] =
            json!({"description": description, "content": {"application/json": {"schema": schema}}});
        self
    }

    /// The names and the meanings of a success's headers.
    pub fn with_headers(self, headers: &[(&str, &str)]) -> Self {
        for &(name, description) in headers {
            self.0["responses"]["200"]["headers"][name] =
                json!({"description": description, "schema": {"type": "string"}});
        }
        self
    }

    pub fn needs_no_key(self) {
        self.0["security"] = json!([]);
    }
}

pub fn named(schema: &str) -> Value {
    json!({"$ref": format!("#/components/schemas/{schema}")})
}

/// Of a body that a client sends.
pub fn sent<T: JsonSchema>() -> Value {
    schema_settings().into_generator().into_root_schema_for::<T>().into()
}

/// Of an answer, which has all of its fields.
pub fn answered<T: JsonSchema>() -> Value {
    schema_settings().for_serialize().into_generator().into_root_schema_for::<T>().into()
}

/// The routes are every family's, and the bodies are its own.
pub fn description(paths: Value, speaks: bool) -> Value {
    let join = |parts: &[Object]| Object::from_iter(parts.iter().flat_map(Object::clone));
    let strict = |about: &str, fields| json!({"type": "object", "description": about, "additionalProperties": false, "properties": fields});
    let file = join(&[properties::<FileOptions>(), properties::<SentCover>()]);
    let (own, mut call, text, prompt) = match speaks {
        true => {
            let own =
                join(&[properties::<speech::Overrides>(), properties::<SubtitleOptions>(), properties::<SentClip>()]);
            (
                own,
                calls::speech::schema(sent::<calls::speech::Body>()),
                sent::<SpeechText>(),
                answered::<SpeechPrompt>(),
            )
        }
        false => {
            let own = join(&[properties::<Overrides>(), properties::<Sources>()]);
            (own, sent::<calls::songs::Body>(), sent::<SongText>(), answered::<SongPrompt>())
        }
    };
    for (name, schema) in properties::<Delivery>() {
        call["properties"][name] = schema;
    }
    let submission = join(&[own, properties::<WeightOptions>(), file.clone()]);
    json!({
        "openapi": "3.1.0",
        "info": {
            "title": "m3",
            "version": "1",
            "description": "Songs with MiniMax-Music3, or speech with Higgs Audio. A body may have 2 MiB for songs, and 32 MiB for speech.",
        },
        "security": [{"key": []}, {}],
        "paths": paths,
        "components": {
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer", "description": "Needed if the server has a key."}},
            "schemas": {
                "Submission": strict("Each field is the option of `m3-run` with that name.", submission),
                "Export": strict("The file to write. It keeps what these leave out.", file),
                "Speech": call,
                "Text": text,
                "Prompt": prompt,
                "Job": answered::<View>(),
                "Error": answered::<Problem>(),
            },
        },
    })
}
