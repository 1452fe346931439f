//! Every route: what it does, takes and gives.

use m3_api::order::json::schema;
use serde_json::json;

use super::openapi::{Routes, answered, named};
use super::{Captioned, about, audio, caption, events, export, jobs, library, prompt, session, speech, takes};

const AUDIO: &[&str] = &["audio/wav", "audio/flac", "audio/mpeg", "audio/ogg", "audio/aac", "audio/mp4", "audio/pcm"];
const EVENTS: &[&str] = &["text/event-stream"];

/// Those that need the key, if there is one.
#[rustfmt::skip]
pub fn for_clients(routes: &mut Routes) {
    routes.add("POST /v1/audio/speech", speech::speech, "createSpeech", "Make audio, and keep nothing. Hanging up cancels it.")
        .takes(named("Speech")).may_be_busy()
        .gives("200", "Songs are stereo, and speech mono. A stream that fails is broken off.", &[AUDIO, EVENTS].concat())
        .header("200", "X-Seed", "The seed.")
        .header("200", "X-Sample-Rate", "In Hz.")
        .header("200", "X-Stop-Reason", "Unless it streams.")
        .header("200", "X-Ignored", "Fields that had no effect.")
        .header("200", "X-Warning", "Notices so far.");
    routes.add("GET /v1/audio/voices", about::voices, "listVoices", "The names for `voice`: the folder's, then the stock ones.")
        .answers(answered::<about::Voices>());
    routes.add("GET /v1/audio/models", about::audio_models, "listAudioModels", "The model's id, for Open WebUI.")
        .answers(answered::<about::AudioModels>());
    routes.add("GET /v1/models", about::models, "listModels", "The model, and its variants with the default first.")
        .answers(answered::<about::Models>());
    routes.add("GET /v1/models/{*id}", about::model, "showModel", "The model, whatever it is called, as in the speech route.")
        .answers(answered::<about::Model>());
    routes.add("POST /v1/prompt", prompt, "showPrompt", "Text as the model will see it.")
        .takes(named("Text")).answers(named("Prompt"));
    routes.add("POST /v1/caption", caption, "writeCaption", "A song's caption in the form that the model knows, from a few fields.")
        .takes(schema::<m3_api::Caption>()).answers(answered::<Captioned>());
    routes.add("POST /v1/session", session, "createSession", "Trade the API key for a cookie that is good for GET requests.")
        .gives("204", "The cookie is set, if there is a key.", &[]);
    routes.add("GET /v1/events", events::of_all, "followJobs", "Follow every job, from now on.")
        .gives("200", "`job` events with a Job, and `deleted` events with an `id`.", EVENTS);
    routes.add("GET /metrics", about::metrics, "metrics", "Counts for Prometheus.")
        .gives("200", "Text.", &["text/plain"]);

    routes.add("GET /v1/jobs", jobs::list, "listJobs", "Jobs, the newest first.")
        .takes_query::<jobs::Search>().answers(answered::<jobs::Page>());
    routes.add("POST /v1/jobs", jobs::submit, "submitJob", "Queue a job, unless the same fields have come with the same key before.")
        .takes(named("Submission")).takes_header(jobs::IDEMPOTENCY_KEY).may_be_busy().gives_json("202", "It is on disk, and will run.", named("Job"));
    routes.add("GET /v1/jobs/{id}", jobs::show, "showJob", "A job.")
        .answers(named("Job"));
    routes.add("PATCH /v1/jobs/{id}", library::change, "renameJob", "Change a job's title, or move it into or out of the trash.")
        .takes(schema::<library::JobChange>()).answers(named("Job"));
    routes.add("DELETE /v1/jobs/{id}", jobs::delete, "deleteJob", "Cancel a job, and remove its files.")
        .gives("204", "It is gone.", &[]);
    routes.add("POST /v1/jobs/{id}/cancel", jobs::cancel, "cancelJob", "Stop a job, unless it is over. Whole takes stay.")
        .answers(named("Job"));
    routes.add("POST /v1/jobs/{id}/retry", library::retry, "retryJob", "Queue a copy of a job that failed or was cancelled.")
        .takes_header(jobs::IDEMPOTENCY_KEY).may_be_busy().gives_json("202", "The new job.", named("Job"));
    routes.add("GET /v1/jobs/{id}/cover", library::cover, "getCover", "The job's cover.")
        .gives("200", "The image.", &["image/jpeg", "image/png"]);
    routes.add("GET /v1/jobs/{id}/events", events::of_job, "followJob", "Follow a job until it is over.")
        .gives("200", "`job` events with a Job, the first at once.", EVENTS);

    let take = |method, end| format!("{method} /v1/jobs/{{id}}/takes/{{take}}{end}");
    routes.add(&take("PATCH", ""), library::mark, "markTake", "Mark a take as a favourite, or not.")
        .takes(schema::<library::TakeChange>()).answers(named("Job"));
    routes.add(&take("POST", "/export"), export::export, "exportTake", "A whole take with another format, level or tags.")
        .takes(named("Export")).gives("200", "The file.", AUDIO).header("200", "X-Warning", "What the user should know.");
    routes.add(&take("GET", "/audio"), audio::audio, "getAudio", "A 16-bit WAV stream until the take is done; then its file.")
        .takes_header("Range")
        .gives("200", "A stream whose job fails is broken off.", AUDIO).header("200", "X-Seed", "The take's seed.")
        .gives("206", "The range of its file.", AUDIO)
        .gives("416", "The range is past the end.", &[]);
    routes.add(&take("GET", "/download"), takes::download, "downloadTake", "A whole take's file, with the title that its job has now.")
        .gives("200", "The file. Its audio is not encoded again.", AUDIO);
    routes.add(&take("GET", "/loudness"), takes::loudness, "getLoudness", "A whole take's loudness.")
        .answers(answered::<takes::Loudness>());
    routes.add(&take("GET", "/sections"), takes::sections, "listSections", "The sections of a song that an edit can name.")
        .answers(answered::<takes::Sections>());
    routes.add(&take("GET", "/recipe"), jobs::recipe, "getRecipe", "The recipe so far. That of speech is JSON Lines.")
        .answers(json!({"type": "object"}));
    routes.add(&take("GET", "/lrc"), jobs::lrc, "getLrc", "The synced lyrics, if the job asked for them.")
        .gives("200", "LRC. Its timing is unverified on the real model.", &["text/plain"]);
    routes.add(&take("GET", "/subtitles"), jobs::subtitles, "getSubtitles", "The subtitles, if the job asked for them.")
        .gives("200", "SRT or WebVTT.", &["application/x-subrip", "text/vtt"]);
    routes.add(&take("GET", "/waveform"), jobs::waveform, "getWaveform", "The take's levels so far.")
        .gives("200", "25 bytes a second, each 255 times the square root of the RMS.", &["application/octet-stream"]);
}

pub fn for_anyone(routes: &mut Routes) {
    routes
        .add("GET /health", about::health, "health", "Answers once the model is loaded.")
        .answers(answered::<about::Health>())
        .gives_json("503", "Jobs wait for disk space, open files or a model file.", answered::<about::Health>())
        .needs_no_key();
}
