//! Whether ranking a replaced span's candidates helps, on trained weights.

use m3::{Backend, Model, Options, Request};

use crate::Folder;

#[test]
fn the_song_goes_on_more_naturally_after_the_chosen_candidate_than_after_an_unranked_one() {
    let (folder, mut options) = (Folder::new(), Options::default());
    folder.convert(0, "--type q8_0 --slim-head");
    options.backend = Backend::Cpu;
    let mut model = Model::load(folder.path("package"), &options).unwrap();
    let mut song = |request: &Request| model.generate(request, |_| Ok(())).unwrap().songs.remove(0);
    let mut gains = Vec::new();
    for seed in 0..20 {
        let mut request = Request::new("A music box, fast, in a major key", m3::INSTRUMENTAL);
        (request.seed, request.settings.steps) = (seed, 1);
        (request.settings.duration, request.settings.min_duration) = (Some(3.0), Some(3.0));
        let original = song(&request).recipe;
        // The unranked one is not among the candidates, so that it can win.
        let [chosen, unranked] = [(100 * seed + 100, None), (100 * seed + 150, Some(1))].map(|(seed, candidates)| {
            song(&original.replace(0.6, 1.6, seed, candidates).unwrap()).log_likelihood.unwrap()
        });
        gains.push(chosen - unranked);
    }
    let (mean, wins) = (gains.iter().sum::<f64>() / 20.0, gains.iter().filter(|&&gain| gain > 0.0).count());
    println!("the chosen one gains {mean:.3} nats a frame, and wins {wins} of 20");
    // The best of 8 beats a ninth in 8 cases of 9, and an unranked one in half.
    assert!(mean > 0.0 && wins >= 15, "{gains:?}");
}
