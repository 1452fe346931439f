//! The public API, and what one model carries from job to job.

use m3::{
    Backend, Event, Field, Kind, Message, Model, Options, Overrides, Recipe, Request, Residency, SongFiles, Stage,
    Start,
};
use m3_convert::synthetic;
use m3_model::Component;
use m3_test_support::checkpoints;
use m3_test_support::common::*;
use m3_test_support::listener::jobs_do_not_hear_each_other;

#[test]
fn a_job_does_not_hear_the_one_before() {
    let mut engine = engine(weights("q4_0-slim"));
    jobs_do_not_hear_each_other(&mut engine, 10);
    engine.set_overlap(true);
    jobs_do_not_hear_each_other(&mut engine, 10);
}

#[test]
fn a_prompt_pass_skips_what_the_last_prompt_shares() {
    let mut options = Options::default();
    options.backend = Backend::Cpu;
    let load = || Model::load(&*PACKAGE, &options).unwrap();
    let run = |model: &mut Model, caption: &str, lyrics: &str| {
        let mut request = Request::new(caption, lyrics);
        request.settings = m3_test_support::common::request(4).settings;
        let (mut tokens, mut audio) = (0, Vec::new());
        let listener = |event: Event| {
            match event {
                Event::Progress { stage: Stage::Prompt, total, .. } => tokens = total,
                Event::Audio { samples, .. } => audio.extend_from_slice(samples),
                _ => {}
            }
            Ok(())
        };
        model.generate(&request, listener).unwrap();
        (tokens, audio)
    };
    // The tiny tokenizer has a token for each byte. A row passes 14 tokens besides the caption and the lyrics.
    let (mut model, long) = (load(), "la ".repeat(200));
    assert_eq!(run(&mut model, "folk", &long).0, 2 * 618);
    assert_eq!(run(&mut model, "folk", &long).0, 0);
    // All of the unconditional row but its last token; and of the conditional one, two control tokens.
    let (tokens, audio) = run(&mut model, "jazz", &long[3..]);
    assert_eq!(tokens, 1 + 613);
    assert!(audio == run(&mut load(), "jazz", &long[3..]).1);
}

#[test]
fn memory_is_as_planned_and_does_not_grow_with_jobs() {
    let mut engine = engine(weights("q4_0-slim"));
    let plan = engine.plan(&request(230)).unwrap();
    let peak = generate(&mut engine, &request(230)).1.peak_bytes;
    assert!((0.95..=1.0).contains(&(peak as f64 / plan.peak_bytes() as f64)), "{peak} bytes against {plan}");

    let mut live_after = |frames| {
        generate(&mut engine, &request(frames));
        engine.devices().compose.live_bytes()
    };
    let [first, .., last] = [3, 4, 5, 6, 3].map(&mut live_after);
    assert_eq!(first, last);
}

#[test]
fn a_longer_song_needs_only_more_kv_cache() {
    // Heads as wide as the real ones: the CPU's cache pads narrower ones.
    let (folder, mut configs) = (Folder::new(), configs());
    configs.language_model.head_dim = 128;
    checkpoints::write_checkpoint(&folder.path("checkpoint"), &configs, &synthetic::tiny_tokenizer(), 0).unwrap();
    convert(&folder.path("checkpoint"), &folder.path("package"), &[("q4_0", true)]);
    let engine = engine(m3_model::package::open(&folder.path("package"), None).unwrap());
    let [short, long] = [900, 8999].map(|frames| engine.plan(&request(frames)).unwrap());
    let config = configs.language_model;
    // Two rows of f16 keys and values, and a row of the RoPE table.
    let per_frame =
        2 * 2 * 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim + 4 * config.head_dim;
    let growth = (long.peak_bytes() - short.peak_bytes()) as f64 / (8099 * per_frame) as f64;
    assert!((0.99..1.01).contains(&growth) && long.residency == Some(Residency::Resident), "{growth}");
}

/// The longer song's samples alone are 32 MB more, as floats.
#[cfg(target_os = "linux")]
#[test]
fn the_process_keeps_no_audio() {
    let folder = Folder::new();
    let [short, long] = [20, 110].map(|seconds| {
        let length = format!("--duration {seconds} --min-duration {seconds}");
        folder.run(&format!("{length} --steps 1 --threads 1 --normalize --metrics metrics.json"));
        folder.json("metrics.json")["peak_host_bytes"].as_u64().unwrap()
    });
    assert!(long < short + 16_000_000, "from {short} to {long} bytes");
}

#[test]
fn silence_and_loops_are_warned_of() {
    let mut silent = weights("q4_0-slim");
    edit(&mut silent, Component::Vocoder, "conv_out.weight_g", |gain| gain[0] = 1e-5);
    assert!(generate(&mut engine(silent), &request(5)).1.songs[0].messages[0].to_string().contains("silent"));

    let mut engine = engine(weights("q4_0-slim"));
    let mut recipe = generate(&mut engine, &request(260)).1.songs.remove(0);
    assert_eq!(recipe.messages, []);
    recipe.recipe.codes.iter_mut().for_each(|codes| codes[0] = 7);
    assert!(generate(&mut engine, &recipe.recipe.replay()).1.songs[0].messages[0].to_string().contains("stuck"));
}

fn on_cpu(change: impl FnOnce(&mut Options)) -> Options {
    let mut options = Options::default();
    options.backend = Backend::Cpu;
    change(&mut options);
    options
}

#[test]
fn a_program_saves_the_files_that_the_command_line_does_and_replays_them() {
    let folder = Folder::new();
    folder.run("--out theirs.wav");
    let mut model = Model::load(&*PACKAGE, &on_cpu(|_| ())).unwrap();
    let mut save = |name: &str, request: Request| {
        let mut files = SongFiles::create(folder.path(name), Default::default(), model.signal()).unwrap();
        let listener = |event: Event| match event {
            Event::Audio { samples, .. } => files.write(samples),
            Event::Finished { song, .. } => files.finish_song(song).map(drop),
            _ => Ok(()),
        };
        model.generate(&request, listener).unwrap();
    };
    let fields = serde_json::json!({"caption": "folk", "lyrics": "la", "duration": 0.4, "steps": 2, "seed": 5});
    save("ours.wav", serde_json::from_value::<Overrides>(fields).unwrap().request(Start::Afresh).unwrap());
    let recipe = Recipe::read(folder.path("ours.json")).unwrap();
    save("again.wav", Overrides::default().request(Start::Replay(&recipe)).unwrap());
    for name in ["ours.wav", "again.wav", "ours.json"] {
        assert!(folder.read(name) == folder.read(&format!("theirs{}", &name[name.find('.').unwrap()..])), "{name}");
    }
}

#[test]
fn errors_and_notices_have_a_kind_and_a_field_and_name_no_flag() {
    let about = |error: m3::Error| {
        let message = error.downcast_ref::<Message>().unwrap();
        assert!(!message.to_string().split('`').step_by(2).any(|text| text.contains("--")), "{message}");
        (message.kind(), message.field().unwrap())
    };
    let failure = |options: Options, change: fn(&mut Request)| {
        let mut request = request(200);
        change(&mut request);
        about(Model::load(&*PACKAGE, &options).and_then(|mut model| model.generate(&request, |_| Ok(()))).unwrap_err())
    };
    assert_eq!(failure(on_cpu(|_| ()), |it| it.settings.top_k = 0), (Kind::Invalid, Field::TopK));
    assert_eq!(failure(on_cpu(|_| ()), |it| it.lyrics.clear()), (Kind::Invalid, Field::Lyrics));
    assert_eq!(failure(on_cpu(|it| it.device = Some(1)), |_| ()), (Kind::Invalid, Field::Device));
    assert_eq!(failure(on_cpu(|it| it.variant = Some("q9".into())), |_| ()), (Kind::NotFound, Field::Variant));
    let plan = engine(weights("q4_0-slim")).plan(&request(50)).unwrap();
    let limit = plan.render_bytes.max(plan.compose_bytes);
    assert_eq!(failure(on_cpu(|it| it.memory_limit = Some(limit)), |_| ()), (Kind::DoesNotFit, Field::Duration));

    let (mut request, mut messages) = (request(1), Vec::new());
    request.lyrics = "[verse] la".into();
    let listener = |event: Event| {
        if let Event::Message(message) = event {
            messages.push(message.clone());
        }
        Ok(())
    };
    Model::load(&*PACKAGE, &on_cpu(|_| ())).unwrap().generate(&request, listener).unwrap();
    assert_eq!(Vec::from_iter(messages.iter().map(|it| (it.kind(), it.field()))), [(Kind::Text, Some(Field::Lyrics))]);
}

#[cfg(unix)]
#[test]
fn a_weight_file_that_is_written_over_stops_the_song_and_is_named() {
    let folder = Folder::new();
    for file in ["language_model_q8_0.gguf", "vocoder.gguf"] {
        convert(&PACKAGE, &folder.path("own"), &[("q8_0", false)]);
        let mut model = Model::load(folder.path("own"), &on_cpu(|_| ())).unwrap();
        let outcome = model.generate(&request(20), |event| match event {
            Event::Progress { stage: Stage::Compose, done: 3, .. } => {
                Ok(std::fs::write(folder.path("own").join(file), "")?)
            }
            Event::Recipe { .. } | Event::Audio { .. } => panic!("{event:?}"),
            _ => Ok(()),
        });
        let error = outcome.unwrap_err();
        assert!(Message::kind_of(&error) == Some(Kind::Overwritten) && error.to_string().contains(file), "{error}");
    }
}
