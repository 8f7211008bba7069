# Rscript peers.R METHOD DIRECTORY: fits grf or BART to the CSV files that peers.py wrote there.
arguments <- commandArgs(trailingOnly = TRUE)
setwd(arguments[2])
read_matrix <- function(name) unname(as.matrix(read.csv(paste0(name, ".csv"), header = FALSE)))
write_matrix <- function(name, values) {
  write.table(values, paste0(name, ".csv"), sep = ",", row.names = FALSE, col.names = FALSE)
}
x <- read_matrix("x")
x_test <- read_matrix("x_test")
y <- drop(read_matrix("y"))
treatment <- drop(read_matrix("treatment"))
contrasts <- drop(read_matrix("contrasts")) # the reference level, then those to compare with it
set.seed(0)

fit_bart <- function(...) dbarts::bart(..., nskip = 500, ndpost = 1000, verbose = FALSE)
inverse_link <- function(outcome, draws) if (all(outcome %in% 0:1)) pnorm(draws) else draws
predict_treatment <- function() {
  fit <- fit_bart(x, treatment, x_test)
  lapply(list(fit$yhat.train, fit$yhat.test), function(d) colMeans(inverse_link(treatment, d)))
}

if (arguments[1] == "grf") {
  forest <- if (file.exists("event.csv")) {
    event <- drop(read_matrix("event"))
    horizon <- drop(read_matrix("horizon"))
    grf::causal_survival_forest(x, y, treatment, event, horizon = horizon, num.threads = 1, seed = 0)
  } else {
    grf::causal_forest(x, y, treatment, num.threads = 1, seed = 0)
  }
  result <- predict(forest, x_test, estimate.variance = TRUE, num.threads = 1)
  steps <- contrasts[-1] - contrasts[1]
  effect <- outer(result$predictions, steps)
  margin <- qnorm(0.975) * outer(sqrt(result$variance.estimates), abs(steps))
  write_matrix("effects", cbind(c(effect), c(effect - margin), c(effect + margin)))
} else if (arguments[1] %in% c("load-grf", "load-dbarts")) { # to time R's start-up alone
  invisible(loadNamespace(sub("load-", "", arguments[1])))
  write_matrix("effects", matrix(0, nrow(x_test), 3))
} else if (arguments[1] == "bart") {
  expected <- predict_treatment()
  inputs <- lapply(contrasts, function(level) cbind(x_test, expected[[2]], level, deparse.level = 0))
  fit <- fit_bart(cbind(x, expected[[1]], treatment, deparse.level = 0), y, do.call(rbind, inputs))
  draws <- inverse_link(y, fit$yhat.test)
  reference <- seq_len(nrow(x_test))
  effect <- draws[, -reference] - c(draws[, reference])
  write_matrix("effects", cbind(colMeans(effect), t(apply(effect, 2, quantile, c(0.025, 0.975)))))
} else {
  write_matrix("effects", unlist(predict_treatment()))
}
