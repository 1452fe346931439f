//! Who hears of a request.

/// Declares a family's `Listener` for the `Event` and the `Report` that are in scope, and the two wrappers that its engine
/// needs. Programs implement each family's trait by its own name, so it cannot be one generic trait.
macro_rules! listener {
    () => {
        /// Hears of one request of a batch.
        pub trait Listener {
            /// An error stops this request, and no other, and becomes its outcome.
            fn event(&mut self, event: Event) -> anyhow::Result<()>;

            /// Called once, as soon as the request is over. No event follows.
            fn outcome(&mut self, outcome: anyhow::Result<Report>);
        }

        /// Runs a batch of one, and returns its outcome.
        pub fn alone(
            on_event: &mut dyn FnMut(Event) -> anyhow::Result<()>,
            run: impl FnOnce(&mut dyn Listener),
        ) -> anyhow::Result<Report> {
            struct Alone<'a>(&'a mut dyn FnMut(Event) -> anyhow::Result<()>, Option<anyhow::Result<Report>>);

            impl Listener for Alone<'_> {
                fn event(&mut self, event: Event) -> anyhow::Result<()> {
                    self.0(event)
                }

                fn outcome(&mut self, outcome: anyhow::Result<Report>) {
                    self.1 = Some(outcome);
                }
            }

            let mut listener = Alone(on_event, None);
            run(&mut listener);
            listener.1.expect("every request has an outcome")
        }

        /// Keeps from a listener whatever may have come from a file that was written over, and names that as the cause.
        pub struct Guarded<'a> {
            pub files: &'a m3_model::FileWatch,
            pub listener: &'a mut dyn Listener,
        }

        impl Listener for Guarded<'_> {
            fn event(&mut self, event: Event) -> anyhow::Result<()> {
                self.files.check().and_then(|()| self.listener.event(event))
            }

            fn outcome(&mut self, outcome: anyhow::Result<Report>) {
                self.listener.outcome(outcome.or_else(|error| self.files.check().and(Err(error))));
            }
        }
    };
}

pub(crate) use listener;
