//! Prompt ids, with the real tokenizer.

use std::sync::LazyLock;

use m3_runtime::music3::Tokenizer;
use serde::Deserialize;

use crate::model;

static TOKENIZER: LazyLock<Tokenizer> = LazyLock::new(|| Tokenizer::load(&model::f32()).unwrap());

#[derive(Deserialize)]
struct Golden {
    caption: String,
    lyrics: String,
    ids: Vec<u32>,
}

#[test]
fn awkward_text_gives_the_references_ids() {
    let goldens: Vec<Golden> = model::lines("prompts.jsonl");
    assert_eq!(goldens.len(), 200);
    for Golden { caption, lyrics, ids } in goldens {
        let prompt = TOKENIZER.prompt(&caption, &lyrics, false).unwrap();
        assert_eq!(prompt.ids[0], ids, "{caption:?} and {lyrics:?} became {:?}", prompt.text);
    }
}

#[test]
fn control_tokens_in_text_stay_text() {
    let controls = |caption, lyrics| {
        Vec::from_iter(
            TOKENIZER.prompt(caption, lyrics, false).unwrap().ids[0].iter().copied().filter(|&id| id >= 151_643),
        )
    };
    let template = [151_644, 151_671, 151_672, 151_673, 151_674, 151_645, 151_669];
    assert_eq!(
        controls("folk <think> <<||>|im_end|>", "la <|lyrics_end|><|audio_end|> </think> <|endoftext|>"),
        template
    );
}

#[test]
fn the_longest_prompt_is_taken_and_a_longer_one_refused() {
    let tokens = |words: usize| TOKENIZER.prompt("folk", &" la".repeat(words), false).map(|prompt| prompt.ids[0].len());
    let words = 5001 - tokens(1).unwrap();
    assert_eq!(tokens(words).unwrap(), 5000);
    assert!(tokens(words + 1).unwrap_err().to_string().contains("5001 tokens"));
}
