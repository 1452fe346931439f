//! Each route is added to the router and to its OpenAPI description in one step. Bodies are described by their types.

use std::sync::Arc;

use axum::Router;
use axum::handler::Handler;
use axum::http::Method;
use axum::routing::on;
use m3_api::order::json::{Object, properties, schema, schema_settings};
use m3_api::order::{FileOptions, SubtitleOptions, WeightOptions};
use m3_api::{Overrides, speech};
use schemars::JsonSchema;
use serde_json::{Value, json};

use super::speech::Delivery;
use crate::catalogue::{SONG_TEXT, SPEECH_TEXT, SongPrompt, SpeechPrompt};
use crate::error::Problem;
use crate::job::View;
use crate::orders::{SentClip, SentCover, Sources};
use crate::{Shared, calls};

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
        // The router's mark for a parameter that may hold slashes.
        let path = &path.replace('*', "");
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

    pub fn takes_header(self, name: &str) -> Self {
        let parameters = self.0["parameters"].as_array_mut().expect("every route has them");
        parameters.push(json!({"name": name, "in": "header", "schema": {"type": "string"}}));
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

    pub fn answers(self, schema: Value) -> Self {
        self.gives_json("200", "OK.", schema)
    }

    pub fn header(self, status: &str, name: &str, description: &str) -> Self {
        self.0["responses"][status]["headers"][name] =
            json!({"description": description, "schema": {"type": "string"}});
        self
    }

    pub fn may_be_busy(self) -> Self {
        self.gives_json("429", "The queue is full.", named("Error")).header("429", "Retry-After", "In seconds.")
    }

    pub fn needs_no_key(self) {
        self.0["security"] = json!([]);
    }
}

pub fn named(schema: &str) -> Value {
    json!({"$ref": format!("#/components/schemas/{schema}")})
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
    let (own, mut call, text, prompt) = if speaks {
        let own = [properties::<speech::Overrides>(), properties::<SubtitleOptions>(), properties::<SentClip>()];
        (join(&own), calls::speech::schema(), SPEECH_TEXT, answered::<SpeechPrompt>())
    } else {
        let own = [properties::<Overrides>(), properties::<Sources>()];
        (join(&own), schema::<calls::songs::Body>(), SONG_TEXT, answered::<SongPrompt>())
    };
    let text = text.iter().map(|&name| (name.into(), own[name].clone())).collect();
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
                "Text": strict("The fields of a job that decide its prompt.", text),
                "Prompt": prompt,
                "Job": answered::<View>(),
                "Error": answered::<Problem>(),
            },
        },
    })
}
