//! Every route: what it does, takes and gives.

use serde_json::json;

use super::openapi::{Routes, answered, named, sent};
use super::{about, audio, events, jobs, library, prompt, session, speech};

const AUDIO: &[&str] = &["audio/wav", "audio/flac", "audio/mpeg", "audio/ogg", "audio/aac", "audio/pcm"];
const EVENTS: &[&str] = &["text/event-stream"];
const BUSY: &str = "The queue is full. Retry-After says when to try again.";

/// Those that need the key, if there is one.
pub fn for_clients(routes: &mut Routes) {
    routes
        .add(
            "POST /v1/audio/speech",
            speech::speech,
            "createSpeech",
            "Make audio and answer with it, keeping nothing. Hanging up cancels it.",
        )
        .takes(named("Speech"))
        .gives(
            "200",
            "Songs are stereo, and speech is mono. If a stream fails, the connection is broken off.",
            &[AUDIO, EVENTS].concat(),
        )
        .with_headers(&[
            ("X-Seed", "The seed."),
            ("X-Sample-Rate", "In Hz."),
            ("X-Stop-Reason", "Unless it streams."),
            ("X-Ignored", "Fields that had no effect."),
            ("X-Warning", "Notices so far."),
        ])
        .gives_json("429", BUSY, named("Error"));
    routes.add("GET /v1/audio/voices", about::voices, "listVoices", "The names for `voice`.").gives_json(
        "200",
        "Those of the voices folder, and then the stock ones.",
        answered::<about::Voices>(),
    );
    routes
        .add("GET /v1/audio/models", about::audio_models, "listAudioModels", "The model's id, for Open WebUI.")
        .gives_json("200", "One model.", answered::<about::AudioModels>());
    routes
        .add("GET /v1/models", about::models, "listModels", "The model, and its variants with the default first.")
        .gives_json("200", "One model.", answered::<about::Models>());
    routes
        .add("POST /v1/prompt", prompt, "showPrompt", "Text as the model will see it.")
        .takes(named("Text"))
        .gives_json("200", "The prompt.", named("Prompt"));
    routes
        .add(
            "POST /v1/session",
            session,
            "createSession",
            "Trade the API key for a cookie that is good for GET requests.",
        )
        .gives("204", "The cookie is set, if there is a key.", &[]);
    routes.add("GET /v1/events", events::of_all, "followJobs", "Follow every job, from now on.").gives(
        "200",
        "`job` events with a Job, and `deleted` events with an `id`.",
        EVENTS,
    );
    routes.add("GET /metrics", about::metrics, "metrics", "Counts for Prometheus.").gives(
        "200",
        "Text.",
        &["text/plain"],
    );
    of_jobs(routes);
    of_takes(routes);
}

pub fn for_anyone(routes: &mut Routes) {
    routes
        .add("GET /health", about::health, "health", "Answers once the model is loaded.")
        .gives_json("200", "Ready.", answered::<about::Health>())
        .gives_json("503", "Jobs wait for disk space, open files or a model file.", answered::<about::Health>())
        .needs_no_key();
}

fn of_jobs(routes: &mut Routes) {
    routes
        .add("GET /v1/jobs", jobs::list, "listJobs", "Jobs, the newest first.")
        .takes_query::<jobs::Search>()
        .gives_json("200", "A page.", answered::<jobs::Page>());
    routes
        .add("POST /v1/jobs", jobs::submit, "submitJob", "Queue a job.")
        .takes(named("Submission"))
        .gives_json("202", "It is on disk, and will run.", named("Job"))
        .gives_json("429", BUSY, named("Error"));
    routes.add("GET /v1/jobs/{id}", jobs::show, "showJob", "A job.").gives_json("200", "The job.", named("Job"));
    routes
        .add(
            "PATCH /v1/jobs/{id}",
            library::rename,
            "renameJob",
            "Change a job's title, which only later exports have.",
        )
        .takes(sent::<library::JobChange>())
        .gives_json("200", "The job.", named("Job"));
    routes.add("DELETE /v1/jobs/{id}", jobs::delete, "deleteJob", "Cancel a job, and remove its files.").gives(
        "204",
        "It is gone.",
        &[],
    );
    routes
        .add("POST /v1/jobs/{id}/cancel", jobs::cancel, "cancelJob", "Stop a job. Whole takes and recipes stay.")
        .gives_json("200", "The job, unchanged if it was over.", named("Job"));
    routes
        .add(
            "POST /v1/jobs/{id}/retry",
            library::retry,
            "retryJob",
            "Queue a copy of a job that failed or was cancelled.",
        )
        .gives_json("202", "The new job.", named("Job"));
    routes.add("GET /v1/jobs/{id}/cover", library::cover, "getCover", "The job's cover.").gives(
        "200",
        "The image.",
        &["image/jpeg", "image/png"],
    );
    routes.add("GET /v1/jobs/{id}/events", events::of_job, "followJob", "Follow a job until it is over.").gives(
        "200",
        "`job` events with a Job, the first at once.",
        EVENTS,
    );
}

fn of_takes(routes: &mut Routes) {
    let of_take = |method: &str, end: &str| format!("{method} /v1/jobs/{{id}}/takes/{{take}}{end}");
    routes
        .add(&of_take("PATCH", ""), library::mark, "markTake", "Mark a take as a favourite, or not.")
        .takes(sent::<library::TakeChange>())
        .gives_json("200", "The job.", named("Job"));
    routes
        .add(
            &of_take("POST", "/export"),
            library::export,
            "exportTake",
            "A whole take with another format, level or tags.",
        )
        .takes(named("Export"))
        .gives("200", "The file.", AUDIO)
        .with_headers(&[("X-Warning", "What the user should know.")]);
    routes
        .add(
            &of_take("GET", "/audio"),
            audio::audio,
            "getAudio",
            "A 16-bit WAV stream until the take is done; then its file.",
        )
        .gives("200", "If a stream's job fails, the connection is broken off.", AUDIO)
        .with_headers(&[("X-Seed", "The take's seed.")])
        .gives("206", "The part of its file that a Range header asks for.", AUDIO)
        .gives("416", "The range is past the end.", &[]);
    routes
        .add(
            &of_take("GET", "/recipe"),
            jobs::recipe,
            "getRecipe",
            "The take's recipe so far. That of speech is JSON Lines.",
        )
        .gives_json("200", "What `m3-run --replay` reads.", json!({"type": "object"}));
    routes
        .add(&of_take("GET", "/lrc"), jobs::lrc, "getLrc", "The take's synced lyrics, if its job asked for them.")
        .gives("200", "LRC. Its timing is unverified on the real model.", &["text/plain"]);
    routes
        .add(
            &of_take("GET", "/subtitles"),
            jobs::subtitles,
            "getSubtitles",
            "The subtitles, if the job asked for them.",
        )
        .gives("200", "SRT or WebVTT.", &["application/x-subrip", "text/vtt"]);
    routes.add(&of_take("GET", "/waveform"), jobs::waveform, "getWaveform", "The take's levels so far.").gives(
        "200",
        "25 bytes a second, each 255 times the square root of the RMS.",
        &["application/octet-stream"],
    );
}
